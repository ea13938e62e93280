"""One module for each command. It reads settings, builds the parts and wires them together."""

from megatrain.utils.torchao_import import silence_torchao

silence_torchao()  # here, since the program and the public functions both begin in this package
