"""A null CUDA runtime, under which megatrain takes its CUDA path on a machine with no card.

Real are torch's CUDA host code with its checks, its allocator, its NCCL process group, and the compilers. No kernel
runs, so an operator's values come from its twin on the CPU, and nothing here says anything of speed or of races.
"""

import os

IS_ACTIVE = "NULL_CUDA_CARDS" in os.environ
IS_HOLLOW = os.environ.get("NULL_CUDA_HOLLOW") == "1"
