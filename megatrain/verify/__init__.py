"""Trains the user's own set-up briefly on several layouts, and compares the curves."""
