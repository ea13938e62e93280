"""Hides the differences between torch's Adam and DeepSpeed's two, and lets each step moments of 16 bits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.config.settings import OptimizerSettings
from megatrain.contracts import WEIGHTS
from megatrain.optim.contract import Shard
from megatrain.optim.rounding import SQUARES, Noise, decode_, encode_, round_
from megatrain.parallel.placement import Placement
from megatrain.utils import hardware, torch_private

MOMENTS = ("exp_avg", SQUARES)
_VECTOR = 64  # a multiple of the numbers in any processor's vector
# How many 16-bit moments are widened at once: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK = 2**20
_GPU_CHUNK = 2**24

_Span = tuple[Tensor, slice]  # of a flattened master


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
        self.state[self._decoy] = {name: torch.zeros_like(self._decoy) for name in MOMENTS}
        dtypes = (hardware.DTYPES[settings.exp_avg_dtype], hardware.DTYPES[settings.exp_avg_sq_dtype])
        self._narrow = {name: dtype for name, dtype in zip(MOMENTS, dtypes, strict=True) if dtype != torch.float32}
        self._noise = Noise(device)

    def adopt(self, shards: Sequence[Shard], placement: Placement) -> None:
        """Learn where the masters lie in the whole model, which decides how their moments are rounded."""
        self._placement = placement
        self._shards: defaultdict[Tensor, list[Shard]] = defaultdict(list)
        for shard in sorted(shards, key=lambda shard: shard.offset):
            self._shards[shard.master].append(shard)

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        state = self.state[master]
        for name in MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(master, dtype=self._narrow.get(name))
        return {name: state[name] for name in MOMENTS}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        if not self._narrow:
            self._step_in_fp32(groups, lr, steps_taken)
            return
        self._noise.step = steps_taken
        for group in groups:
            for chunk in _chunks(group["params"], _CPU_CHUNK if self._decoy.is_cpu else _GPU_CHUNK):
                with self._widened(chunk) as stand_ins:
                    self._step_in_fp32([group | {"params": stand_ins}], lr, steps_taken)

    @contextmanager
    def _widened(self, chunk: list[_Span]) -> Iterator[list[Tensor]]:
        """Yield stand-ins for the spans, whose moments are fp32. Afterwards, round those back."""
        stand_ins = [master.detach().view(-1)[span] for master, span in chunk]
        sizes = [len(values) for values in stand_ins]
        held = {name: [self.moments(master)[name].view(-1)[span] for master, span in chunk] for name in MOMENTS}
        wide = {name: stand_ins[0].new_empty(sum(sizes)) for name in self._narrow}
        parts = held | {name: list(flat.split(sizes)) for name, flat in wide.items()}
        for name, dtype in self._narrow.items():
            torch_private.foreach_copy_(parts[name], held[name])
            decode_(name, wide[name], dtype)
        for number, (master, span) in enumerate(chunk):
            assert master.grad is not None
            stand_ins[number].grad = master.grad.reshape(-1)[span]
            self.state[stand_ins[number]] = {name: parts[name][number] for name in MOMENTS}
        yield stand_ins
        for values in stand_ins:
            del self.state[values]
        noise = torch.cat([run for master, span in chunk for run in self._noise_for(master, span)])
        for name, dtype in self._narrow.items():
            round_(encode_(name, wide[name], dtype), dtype, noise)
            torch_private.foreach_copy_(held[name], parts[name])

    def _noise_for(self, master: Tensor, span: slice) -> Iterator[Tensor]:
        """Yield a span's noise in runs. Every copy of a weight gets the same, wherever it lies and by any name."""
        done = span.start
        for shard in self._shards[master]:
            first, stop = max(done, shard.offset), min(span.stop, shard.offset + shard.length)
            if first < stop:
                yield self._noise.read("padding", done, first)
                name = self._placement.aliases.get(WEIGHTS + shard.name, WEIGHTS + shard.name)
                shift = shard.start - shard.offset
                yield self._placement.read(shard.name, self._noise, name, first + shift, stop + shift)
                done = stop
        yield self._noise.read("padding", done, span.stop)

    def _step_in_fp32(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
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


def _chunks(masters: Sequence[Tensor], most: int) -> Iterator[list[_Span]]:
    """Cut large masters and join small ones, into lists of spans with at most so many elements."""
    chunk: list[_Span] = []
    size = 0
    for master in masters:
        for start in range(0, master.numel(), most):
            length = min(most, master.numel() - start)
            if size + length > most:
                yield chunk
                chunk, size = [], 0
            chunk.append((master, slice(start, start + length)))
            size += length
    if chunk:
        yield chunk


def torchs_adam(settings: OptimizerSettings, device: torch.device, remark: str = "") -> Adam:
    options = {"fused": True, "decoupled_weight_decay": settings.decoupled_weight_decay}
    return Adam(f"torch's fused AdamW{remark}", torch.optim.Adam, options, settings, device)
