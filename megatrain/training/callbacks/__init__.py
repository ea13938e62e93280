"""The built-in callbacks. Every rank runs each of them; only output is the first rank's.

A checkpoint stores their state under their class names, so those names are part of its format.
"""
