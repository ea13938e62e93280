"""A run, in this order: `resume`, `prepare`, `build_model`, `build_callbacks`, and then the loop of `trainer`."""
