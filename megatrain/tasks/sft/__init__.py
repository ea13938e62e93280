"""Supervised finetuning: learn the responses to prompts, or the assistant's turns in a chat."""
