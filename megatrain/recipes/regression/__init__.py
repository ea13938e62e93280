"""A small network fitted to a table by mean squared error. It is the shortest recipe."""
