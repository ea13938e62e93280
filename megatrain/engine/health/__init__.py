"""Watches the layers of a model while it trains, and keeps its attention logits in bounds."""
