"""Turns files into batches. Data order is a function of the seed and a position, so a run can resume anywhere."""
