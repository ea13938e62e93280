"""One module for each command. It reads settings, builds the parts and wires them together."""
