"""Direct preference optimisation (Rafailov and others, 2023): learn to prefer the better of two replies."""
