"""Scores a live model on the tasks of lm-evaluation-harness (Gao and others, 2023)."""
