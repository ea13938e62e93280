"""The release of megatrain."""

__version__ = "0.2.0"
