"""Runs one rank of a large job on this machine, with stand-ins for the others."""
