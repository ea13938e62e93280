"""Distillation (Hinton and others, 2015): a model learns a frozen teacher's distribution beside its labels."""
