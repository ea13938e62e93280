"""The prior of Jukebox (Dhariwal and others, 2020): the built-in transformer over a VQ-VAE's codes."""
