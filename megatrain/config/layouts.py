"""Which kinds of parallelism go together and, for those that do not, the nearest layout that works."""

import math
from dataclasses import asdict, astuple
from itertools import product

from megatrain.config.options import Choices, flag_of
from megatrain.config.settings import ModelSettings, ParallelSettings
from megatrain.errors import InputError
from megatrain.optim.table import OPTIMIZERS

_HIGHEST_STAGE = {"pipeline": 1, "expert": 2}
_CLASHES = [("tensor", "sequence"), ("pipeline", "sequence"), ("pipeline", "expert"), ("sequence", "expert")]


def highest_stage(parallel: ParallelSettings) -> int:
    """Of ZeRO."""
    return min(_HIGHEST_STAGE.get(kind, 3) if size > 1 else 3 for kind, size in _by_kind(parallel).items())


def check_layout(
    parallel: ParallelSettings, stage: int, ranks: int, model: ModelSettings, optimizer: str, asked: Choices
) -> None:
    if (obstacle := _obstacle(parallel, stage, ranks, model, optimizer)) is None:
        return
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    candidates = [
        (other := ParallelSettings(*sizes), min(stage, highest_stage(other)))
        for sizes in product(*(divisors if size > 1 else [1] for size in astuple(parallel)))
    ]
    nearest, nearest_stage = min(
        (each for each in candidates if _obstacle(*each, ranks, model, optimizer) is None),
        key=lambda each: (_distance(parallel, each[0]), -each[1]),
    )
    changes = [f"{flag_of(name)} {size}" for name, size in asdict(nearest).items() if size != getattr(parallel, name)]
    if nearest_stage != stage:
        is_in_json = "zero_optimization" in asked["zero_stage"].origin
        changes.append(
            f"--deepspeed_config ds_configs/zero{nearest_stage}.json" if is_in_json else f"--zero-stage {nearest_stage}"
        )
    enough = -(-ranks // parallel.fewest_ranks) * parallel.fewest_ranks
    more = f", or start {enough} ranks" * (_obstacle(parallel, stage, enough, model, optimizer) is None)
    raise InputError(f"{obstacle}; the nearest layout that works has {' '.join(changes)}{more}")


def _obstacle(parallel: ParallelSettings, stage: int, ranks: int, model: ModelSettings, optimizer: str) -> str | None:
    sizes = _by_kind(parallel)
    flags = {name.partition("_")[0]: f"{flag_of(name)} {size}" for name, size in asdict(parallel).items() if size > 1}
    for first, second in _CLASHES:
        if first in flags and second in flags:
            return f"{flags[first]} does not combine with {flags[second]}"
    for kind, highest in _HIGHEST_STAGE.items():
        if kind in flags and stage > highest:
            return f"{flags[kind]} does not combine with ZeRO stage {stage}"
    if "tensor" in flags and OPTIMIZERS[optimizer].takes_whole_matrices:
        return f"{flags['tensor']} does not combine with --optimizer {optimizer}, which needs whole matrices"
    most = [
        ("tensor", "num_attention_heads"),
        ("tensor", "ffn_hidden_size"),
        ("sequence", "num_attention_heads"),
        ("pipeline", "num_layers"),
    ]
    for kind, name in most:
        if sizes[kind] > getattr(model, name):
            return f"{flags[kind]} is more than {flag_of(name)} {getattr(model, name)}"
    if model.num_experts % sizes["expert"]:
        return f"{flags['expert']} does not divide --num-experts {model.num_experts}"
    if ranks % (unit := parallel.fewest_ranks):
        return f"{' with '.join(flags.values())} needs a multiple of {unit} ranks, and there {_are(ranks)}"
    return None


def _by_kind(parallel: ParallelSettings) -> dict[str, int]:
    return {name.partition("_")[0]: size for name, size in asdict(parallel).items()}


def _distance(one: ParallelSettings, other: ParallelSettings) -> float:
    pairs = [pair for pair in zip(astuple(one), astuple(other), strict=True) if pair[0] != pair[1]]
    return sum(1 + abs(math.log(first / second)) for first, second in pairs)


def _are(ranks: int) -> str:
    return "is 1" if ranks == 1 else f"are {ranks}"
