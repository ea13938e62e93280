"""Frozen, typed settings, and how flags, run files and DeepSpeed's JSON resolve into them. Imports no torch."""
