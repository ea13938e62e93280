"""Hides the differences between torch's Adam and DeepSpeed's two."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.config.settings import OptimizerSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
_VECTOR = 64  # a multiple of the numbers in any processor's vector


class Adam:
    """Steps whichever master tensors it is handed, at a step count that it is told.

    Each implementation counts steps its own way, and FusedAdam only on the last tensor of a group.
    """

    def __init__(
        self, name: str, kind: Any, options: dict[str, Any], settings: OptimizerSettings, device: torch.device
    ) -> None:
        self.name = name
        self._is_torchs = kind is torch.optim.Adam
        self._decoy = torch.zeros(1, device=device)
        self._decoy.grad = torch.zeros_like(self._decoy)
        betas = (settings.adam_beta1, settings.adam_beta2)
        self._inner: torch.optim.Optimizer = kind([self._decoy], betas=betas, eps=settings.adam_eps, **options)
        self._defaults = self._inner.param_groups[0]
        self.state = self._inner.state

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        state = self.state[master]
        for name in MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(master)
        return {name: state[name] for name in MOMENTS}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        with ExitStack() as stack:
            own = []
            for group in groups:
                parts = [stack.enter_context(self._in_whole_vectors(master)) for master in group["params"]]
                own.append({"params": list(chain(*parts)), "weight_decay": group["weight_decay"], "lr": lr})
            self._step(own, steps_taken)

    @contextmanager
    def _in_whole_vectors(self, master: Tensor) -> Iterator[list[Tensor]]:
        """Stand-ins for a flat master: its body, and a padded copy of its last few numbers.

        A CPU kernel rounds the numbers that fill no vector differently. The ranks of a split model hold copies of one
        weight at different places in their masters, and those copies would drift apart.
        """
        if not (master.is_cpu and master.dim() == 1 and master.grad is not None and len(master) % _VECTOR):
            yield [master]
            return
        cut = len(master) // _VECTOR * _VECTOR
        rest = len(master) % _VECTOR
        wholes = [master.detach(), master.grad, *(self.moments(master)[name] for name in MOMENTS)]
        bodies = [whole[:cut] for whole in wholes]
        ends = [F.pad(whole[cut:], (0, _VECTOR - rest)) for whole in wholes]
        stand_ins = []
        for values, gradient, *moments in [bodies, ends] if cut else [ends]:
            values.grad = gradient
            self.state[values] = dict(zip(MOMENTS, moments, strict=True))
            stand_ins.append(values)
        yield stand_ins
        for whole, end in zip(wholes, ends, strict=True):
            whole[cut:] = end[:rest]
        for values in stand_ins:
            del self.state[values]

    def _step(self, own: list[dict[str, Any]], steps_taken: int) -> None:
        if self._decoy.is_cpu and not self._is_torchs:
            # DeepSpeed's CPU kernel keeps beta^step as a running product, which rounds differently from the power that
            # a resumed process starts with. A step with other betas makes it take the power every time.
            own.insert(0, {"params": [self._decoy], "betas": (0.123, 0.123)})
        self._inner.param_groups = [self._defaults | group for group in own]
        for group in own:
            masters = group["params"]
            counts: Any = [steps_taken] * len(masters)
            if self._is_torchs and masters:
                counts = torch.full((len(masters),), float(steps_taken), device=masters[0].device)
            for master, count in zip(masters, counts, strict=True):
                self.moments(master)
                self.state[master]["step"] = count
        self._inner.step()
        self._inner.param_groups = []  # the stand-ins would keep their gradients alive


def torchs_adam(settings: OptimizerSettings, device: torch.device, remark: str = "") -> Adam:
    options = {"fused": True, "decoupled_weight_decay": settings.decoupled_weight_decay}
    return Adam(f"torch's fused AdamW{remark}", torch.optim.Adam, options, settings, device)
