"""The architectures of `transformers` that convert to and from the built-in model, one file for each."""
