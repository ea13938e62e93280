"""The engine on DeepSpeed. No other package imports DeepSpeed, and the modules of this one take it from here."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed's import warns on standard output

import deepspeed
import deepspeed.moe.layer
import deepspeed.runtime.zero.stage3

__all__ = ["deepspeed"]
