"""A GAN whose discriminator has a memory, after Kim, Kim and Kim, "Memorization Precedes Generation" (2018)."""
