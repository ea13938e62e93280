"""Scores a model on held-out data, for pretraining, finetuning and `evaluate` alike, and keeps the best."""
