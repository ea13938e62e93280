"""Rotary positions (Su and others, 2021), and the ways to stretch them over a longer context.

Shapes: B samples, S positions, R rotated features in a head.
"""

import math

import torch
from torch import Tensor

from megatrain.config.model import ModelSettings

Rotation = tuple[Tensor, Tensor]  # cosines and sines, (B or 1, 1, S, R / 2)


def rotation_at(positions: Tensor, settings: ModelSettings, has_window: bool = False) -> Rotation:
    """Return the rotary embedding, in fp32 whatever the model's precision: bf16 can't tell position 256 from 257."""
    frequencies, amplitude = rotary_frequencies(settings, has_window, positions.device)
    angles = positions[:, None, :, None] * frequencies
    return (angles.cos(), angles.sin()) if amplitude == 1 else (angles.cos() * amplitude, angles.sin() * amplitude)


def rotary_frequencies(settings: ModelSettings, has_window: bool, device: torch.device) -> tuple[Tensor, float]:
    """Return the angle by which each pair of features turns at each position, and the factor on the result."""
    own_base = settings.window_rope_theta if has_window else None
    pairs = torch.arange(0, settings.rotated_size, 2, device=device, dtype=torch.float32)
    frequencies = 1 / (own_base or settings.rope_theta) ** (pairs / settings.rotated_size)
    if own_base or not (factor := settings.rope_scaling_factor):
        return frequencies, 1.0
    if settings.rope_scaling_type == "linear":
        return frequencies / factor, 1.0
    if settings.rope_scaling_type == "yarn":
        kept = _kept_by_yarn(settings, device)
        amplitude = settings.yarn_attention_factor or yarn_amplitude(factor)
    else:  # Llama 3.1: frequencies with under one turn in the original context slow down; those with over four stay.
        kept = ((frequencies * settings.rope_original_context / math.tau - 1) / 3).clamp(0, 1)
        amplitude = 1.0
    return frequencies * (kept + (1 - kept) / factor), amplitude


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    """Return how much YaRN (Peng and others, 2023) sharpens attention for a context that is `factor` times as long."""
    return 1 + weight * math.log(max(factor, 1)) / 10


def _kept_by_yarn(settings: ModelSettings, device: torch.device) -> Tensor:
    """Return each frequency's share that is not slowed. It falls from 1 to 0, in equal steps over whole pairs."""
    size = settings.rotated_size

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(settings.rope_original_context / (turns * math.tau), settings.rope_theta)

    first = max(0, math.floor(pair_with(settings.yarn_beta_fast)))
    last = min(size - 1, math.ceil(pair_with(settings.yarn_beta_slow)))
    return 1 - ((torch.arange(size // 2, device=device) - first) / (last - first or 1e-3)).clamp(0, 1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate the last R features of each head. Each of their first half is paired with one of the second."""
    cos, sin = rotation
    half = cos.shape[-1]
    if (fixed := x.shape[-1] - 2 * half) > 0:
        return torch.cat([x[..., :fixed], rotate(x[..., fixed:], rotation)], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
