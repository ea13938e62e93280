"""Paths that may be URLs of fsspec, and what it takes to read and write there as on a disk."""
