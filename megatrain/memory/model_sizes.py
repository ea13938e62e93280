"""Counts a model's parameters: all of them, and those that one rank holds under any split."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from megatrain.config.model import MODEL_KINDS, ModelSettings
from megatrain.config.settings import ParallelSettings
from megatrain.models.calling import foreign_modules
from megatrain.models.compile import blocks_of, hidden_matrices
from megatrain.models.layers import Linear
from megatrain.optim.registry import OPTIMIZERS

BITWISE_BUCKET_BYTES = 2**26

# The built-in model's tensors that tensor parallelism cuts.
_CUT = re.compile(
    r"(qkvz?|\.ba|up)\.(weight|bias|lora\.left)$|\.out\.(weight|lora\.right)$|(tokens|mixer|^head)\.weight$"
    r"|\.(a_log|dt_bias)$"
)


@dataclass(frozen=True)
class ParamCounts:
    parameters: int
    trainable: int
    under_adam: int  # the other trainable ones are under an optimizer that takes whole matrices
    in_experts: int  # counts only trainable ones
    in_matrices: int  # the trainable ones in the blocks' matrices
    largest_tensor: int
    largest_block: int

    @property
    def bitwise_sum_bytes(self) -> int:
        """The size of a bitwise run's sums of gradients."""
        return 4 * self.in_matrices + 8 * (self.trainable - self.in_matrices)


@dataclass(frozen=True)
class Part:
    """What one rank holds of the model, before ZeRO shards it."""

    counts: ParamCounts
    stage: int
    is_last: bool
    layers: int
    routed: int  # the layers that have experts


def count_parameters(model: nn.Module, optimizer: str) -> ParamCounts:
    """Count the parameters of a model, which may be on the meta device."""
    return Outline(model, optimizer).whole


class Outline:
    """The sizes of a model's tensors. It works out a split by arithmetic, since a search tries hundreds."""

    def __init__(self, model: nn.Module, optimizer: str) -> None:
        matrices = hidden_matrices(model)
        layers = {each: layer for layer, block in enumerate(blocks_of(model)) for each in block.parameters()}
        self._tensors: dict[int | str, dict[str, ParamCounts]] = defaultdict(dict)  # by layer, or else by name
        for name, parameter in model.named_parameters():
            size = parameter.numel()
            trainable = size * parameter.requires_grad
            in_matrices = trainable * (name in matrices)
            under_adam = trainable - in_matrices * OPTIMIZERS[optimizer].takes_whole_matrices
            counts = ParamCounts(size, trainable, under_adam, trainable * (".experts." in name), in_matrices, size, 0)
            self._tensors[layers.get(parameter, name)][name] = counts
        foreign = foreign_modules(model)
        self._in_own_layers = {name for name, _ in model.named_parameters() if name.rpartition(".")[0] in foreign}
        linear = [name for name, module in foreign.items() if isinstance(module, Linear)]
        self._cut_by_outputs = {f"{name}.{own}" for name in linear for own in ["weight", "bias", "lora.left"]}
        self._is_tied = getattr(model, "is_tied", False)
        self._has_head = hasattr(model, "head")
        self._shares: dict[tuple[int, int], dict[int | str, ParamCounts]] = {}
        self._parts: dict[ParallelSettings, list[Part]] = {}
        self.whole = _total(self._shares_of(1, 1, 1).values())

    def parts(self, model: ModelSettings, parallel: ParallelSettings) -> list[Part]:
        """Return the parts that may be the largest or the slowest, or have the least to train."""
        parallel = replace(parallel, context_parallel_size=1)  # which divides no weight
        if parallel not in self._parts:
            parts = [self._part(model, parallel, *each) for each in enumerate(self._stages(model, parallel))]
            longest = max(parts, key=lambda part: (part.routed, part.layers))
            idlest = min(parts, key=lambda part: part.counts.trainable > 0)
            self._parts[parallel] = list(dict.fromkeys([parts[0], longest, idlest, parts[-1]]))
        return self._parts[parallel]

    def part_of_stage(self, model: ModelSettings, parallel: ParallelSettings, stage: int) -> Part:
        return self._part(model, parallel, stage, self._stages(model, parallel)[stage])

    def _stages(self, model: ModelSettings, parallel: ParallelSettings) -> list[Collection[int]]:
        stages = parallel.pipeline_model_parallel_size
        layers = range(model.num_layers)
        if stages == 1:
            return [layers]
        if chunk := parallel.num_layers_per_virtual_pipeline_stage:
            return [[layer for layer in layers if layer // chunk % stages == stage] for stage in range(stages)]
        from megatrain.parallel.pipeline import layers_by_stage  # which imports torch's compiler, and that is slow

        return [*layers_by_stage(model, stages, self._has_head)]

    def _part(self, model: ModelSettings, parallel: ParallelSettings, stage: int, layers: Collection[int]) -> Part:
        is_last = stage == parallel.pipeline_model_parallel_size - 1

        def is_held(place: int | str) -> bool:
            if isinstance(place, int):
                return place in layers or (stage == 0 and is_last)
            if not place.startswith("embedding."):
                return is_last
            return stage == 0 or (is_last and self._is_tied and place == "embedding.tokens.weight")

        sizes = (parallel.tensor_model_parallel_size, parallel.expert_parallel_size, model.num_attention_heads)
        counts = _total([share for place, share in self._shares_of(*sizes).items() if is_held(place)])
        return Part(counts, stage, is_last, len(layers), sum(layer in model.expert_layers for layer in layers))

    def _shares_of(self, tensor: int, expert: int, heads: int) -> dict[int | str, ParamCounts]:
        """Return the first rank's share of each layer, and of each tensor outside them."""

        def share(name: str, counts: ParamCounts) -> ParamCounts:
            cut = math.ceil(heads / tensor) / heads if ".attention." in name else 1 / tensor
            cut = cut if _CUT.search(name) else 1
            if name in self._in_own_layers:
                cut = 1 / tensor if name in self._cut_by_outputs else 1
            kept = cut / (expert if ".experts." in name else 1)
            sums = (counts.parameters, counts.trainable, counts.under_adam, counts.in_experts, counts.in_matrices)
            return ParamCounts(*(round(count * kept) for count in sums), round(counts.parameters * cut), 0)  # type: ignore[call-arg]

        if (tensor, expert) not in self._shares:
            shares = self._shares[tensor, expert] = {}
            for place, tensors in self._tensors.items():
                total = _total([share(name, counts) for name, counts in tensors.items()])
                shares[place] = replace(total, largest_block=total.parameters if isinstance(place, int) else 0)
        return self._shares[tensor, expert]


def _total(counts: Collection[ParamCounts]) -> ParamCounts:
    return ParamCounts(
        sum(each.parameters for each in counts),
        sum(each.trainable for each in counts),
        sum(each.under_adam for each in counts),
        sum(each.in_experts for each in counts),
        sum(each.in_matrices for each in counts),
        max((each.largest_tensor for each in counts), default=0),
        max((each.largest_block for each in counts), default=0),
    )


def llama_like(model: Any, settings: ModelSettings) -> ModelSettings:
    """Return the dense Llama that is as wide and as deep as a model of `transformers`, and does as much for a token."""
    config = model.config.get_text_config()

    def first_of(*names: str) -> int:
        return next((size for name in names if isinstance(size := getattr(config, name, None), int) and size), 0)

    blocks = blocks_of(model)
    width = first_of("hidden_size") or model.get_input_embeddings().weight.shape[1]
    heads = first_of("num_attention_heads")
    head_size = first_of("head_dim") or width // (heads or 1)
    key_heads = first_of("num_key_value_heads") or heads
    experts = first_of("num_local_experts", "n_routed_experts", "num_experts")
    chosen = (first_of("num_experts_per_tok", "moe_topk") or 1) / experts if experts else 1
    used = sum(
        parameter.numel() * (chosen if ".experts." in f".{name}" else 1)
        for block in blocks
        for name, parameter in block.named_parameters()
    )
    in_attention = 2 * width * head_size * (heads + key_heads)
    sizes: Mapping[str, Any] = {
        "num_layers": len(blocks),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "kv_channels": head_size,
        "ffn_hidden_size": max(1, round((used / len(blocks) - in_attention) / (3 * width))),
    }
    return replace(settings, **MODEL_KINDS["llama"], **sizes)
