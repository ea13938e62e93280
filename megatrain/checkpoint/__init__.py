"""Checkpoints as logical tensors stored in pieces, and the run folder that holds them. See docs/formats.md."""
