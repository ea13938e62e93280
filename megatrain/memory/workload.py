"""`Workload`: a model, its settings and its ranks, from which both the memory and the time are predicted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.settings import Settings
from megatrain.config.zero_defaults import zero_section
from megatrain.errors import InputError
from megatrain.memory.model_sizes import Outline, ParamCounts, Part
from megatrain.memory.teacher import TeacherSizes
from megatrain.models.model_source import ModelSource
from megatrain.optim.registry import OPTIMIZERS

_DEFAULTS = {
    "stage3_max_reuse_distance": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "zero_hpz_partition_size": 1,
}


@dataclass(frozen=True)
class Workload:
    """Everything that a rank's memory and time depend on. The precision and compiling are already resolved."""

    settings: Settings
    deepspeed: DeepSpeedJson
    outline: Outline
    ranks: int
    device: str
    source: ModelSource  # which says what layouts the model takes
    shape: Literal["exact", "llama", "unknown"]  # how well `settings.model` gives the activations and the FLOPs
    has_base: bool  # which holds the frozen weights, so that checkpoints need not
    validates: bool
    teacher: TeacherSizes | None = None

    @property
    def has_known_shape(self) -> bool:
        return self.shape != "unknown"

    @property
    def counts(self) -> ParamCounts:
        """The counts of the whole model."""
        return self.outline.whole

    @property
    def parts(self) -> list[Part]:
        return self.outline.parts(self.settings.model, self.settings.parallel)

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.settings.parallel.ranks_for_a_sample

    @property
    def replicas(self) -> int:
        """The number of ranks that ZeRO shards over."""
        return self.data_ranks * self.settings.parallel.context_parallel_size

    @property
    def keeps_averages(self) -> bool:
        return self.settings.optimizer.ema_decay > 0

    def share_of(self, counts: ParamCounts) -> float:
        """Return the fraction of its part that ZeRO leaves a rank. Experts have fewer replicas."""
        in_experts = counts.in_experts / max(1, counts.trainable)
        return (1 + in_experts * (self.settings.parallel.expert_parallel_size - 1)) / self.replicas

    def offloads(self, what: str) -> bool:
        return self.deepspeed.offloads(what)

    @property
    def offloads_any(self) -> bool:
        return self.offloads("optimizer") or self.offloads("param")

    def tunable(self, key: str) -> float:
        value = self._zero_section[key]
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(
                f'"zero_optimization.{key}" in {self.deepspeed.name} must be a number, not {value!r}'
            ) from None

    @cached_property
    def _zero_section(self) -> dict[str, Any]:
        return _DEFAULTS | zero_section(self.deepspeed, self.settings.engine, self.device == "cpu", self.replicas)

    def moment_bytes(self, counts: ParamCounts) -> int:
        optimizer = self.settings.optimizer
        of_adam = sum(4 if kind == "fp32" else 2 for kind in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype))
        of_the_rest = 4 * OPTIMIZERS[optimizer.optimizer].moments
        return of_adam * counts.under_adam + of_the_rest * (counts.trainable - counts.under_adam)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint, which leaves out frozen pretrained weights."""
        counts = self.counts
        averages = counts.trainable if self.keeps_averages else 0
        return 4 * ((counts.trainable if self.has_base else counts.parameters) + averages) + self.moment_bytes(counts)
