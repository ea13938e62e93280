"""Imports weights from Hugging Face and DeepSpeed, and exports them to Hugging Face."""
