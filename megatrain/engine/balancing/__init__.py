"""Keeps the experts of a mixture evenly loaded."""
