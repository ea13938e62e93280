"""From files to batches. Every order is a function of the seed and a position, so any place can be sought."""
