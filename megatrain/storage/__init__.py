"""Reads and writes local paths and fsspec's URLs alike."""
