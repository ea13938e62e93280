"""Finds the cause of a loss spike by replaying it, and tests the answer by replaying without that."""
