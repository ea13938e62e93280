"""How much memory this rank uses."""

import resource
import sys

import psutil
import torch


def memory_mb(device: torch.device) -> dict[str, float]:
    """In units of 2^20 bytes. On a CPU, `allocated` is the whole process's resident memory."""
    resident = psutil.Process().memory_info().rss
    peak = max(resident, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    readings = {"allocated": resident, "max_allocated": peak}
    if device.type == "cuda":
        readings = {
            "allocated": torch.cuda.memory_allocated(device),
            "max_allocated": torch.cuda.max_memory_allocated(device),
            "reserved": torch.cuda.memory_reserved(device),
            "max_reserved": torch.cuda.max_memory_reserved(device),
            "host_resident": resident,
            "max_host_resident": peak,
        }
    return {name: round(size / 2**20, 2) for name, size in readings.items()}
