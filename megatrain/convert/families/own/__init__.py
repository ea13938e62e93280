"""Exports a model that no class of `transformers` can express, with a modelling file beside its weights."""
