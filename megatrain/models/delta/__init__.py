"""The gated delta net: a layer that mixes positions through a state of fixed size, in place of attention."""
