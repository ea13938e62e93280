"""Chooses among the kernels: their precision, whether they are deterministic, and the one for attention."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def using_kernels(tf32: bool = False, deterministic: bool = False, fixed_shapes: bool = False) -> Iterator[None]:
    """Set torch's switches for a run, and restore them afterwards."""
    with ExitStack() as undo:

        def switch(owner: Any, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        switch(torch.backends.cudnn, "allow_tf32", tf32)  # for convolutions and LSTMs, torch's default is on
        if tf32:
            switch(torch.backends.cuda.matmul, "allow_tf32", True)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            switch(torch.backends.cudnn, "benchmark", False)
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
            switch(torch.utils.deterministic, "fill_uninitialized_memory", False)  # a pass over each new tensor
        if deterministic or not fixed_shapes:
            undo.enter_context(without_cudnn_attention())
        yield


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set the number of CPU threads for a block. It changes the rounding, since threads divide long sums."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Leave attention to the flash and memory-efficient kernels. cuDNN's builds a plan for each new shape."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
