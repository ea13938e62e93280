"""The blocks' matrix products in FP8. Weights, gradients and checkpoints stay as they are in a bf16 run."""
