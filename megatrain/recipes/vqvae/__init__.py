"""The VQ-VAE of Jukebox (Dhariwal and others, 2020)."""
