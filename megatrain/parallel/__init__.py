"""Splits the built-in model over ranks by replacing its modules. It is plain torch, and works on the meta device."""
