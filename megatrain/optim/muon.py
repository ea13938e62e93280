"""Muon's arithmetic (Jordan and others, 2024), by default with updates as large as Adam's (Liu and others, 2025)."""

import math

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)  # steep at 0, at the price of leaving singular values between 0.7 and 1.2
_ADAMS_RMS = 0.2


def orthogonalised(update: Tensor, steps: int, dtype: torch.dtype, scale_mode: str | None = None) -> Tensor:
    """The matrix with its singular values brought near 1, and then scaled by its shape."""
    is_tall = update.shape[0] > update.shape[1]
    x = update.T if is_tall else update
    x = (x / torch.linalg.vector_norm(x, dim=1).norm().clamp(min=1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).float() * _scale(scale_mode, *update.shape)


def _scale(mode: str | None, rows: int, columns: int) -> float:
    if mode == "unit_rms_norm":
        return math.sqrt(rows / columns)
    if mode == "shape_scaling":
        return math.sqrt(max(1, rows / columns))
    spectral = math.sqrt(max(rows, columns))  # which gives the elements an RMS of 1
    return spectral if mode == "spectral" else _ADAMS_RMS * spectral
