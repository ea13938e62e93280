"""The engine on DeepSpeed. No other package imports DeepSpeed."""
