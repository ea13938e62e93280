"""Imports DeepSpeed, quietly and with its CPU quirks settled. The other modules take it from here."""

import logging
import os
import warnings

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or it warns on standard output

import deepspeed
import deepspeed.moe.layer
import deepspeed.runtime.pipe.schedule
import deepspeed.runtime.zero.stage3
from deepspeed.accelerator import get_accelerator

__all__ = ["deepspeed", "start_deepspeed"]


def start_deepspeed() -> None:
    """Call after the ranks have joined."""
    deepspeed.utils.logger.setLevel(logging.ERROR)  # the run's log reports what it would warn of, such as overflows
    # Its shared-memory all-reduce takes most of a minute to build, and leaves 69 MB for each rank in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls, not ours
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True  # torch computes it on any processor, if slowly
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
