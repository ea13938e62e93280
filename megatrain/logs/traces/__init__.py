"""Reads the traces of torch's profiler, and says where their time goes."""
