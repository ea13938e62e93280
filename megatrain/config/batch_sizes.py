"""Settles global batch = micro-batch x passes x data-parallel ranks from whichever factors were chosen."""

from megatrain.config.options import Choice, Choices
from megatrain.config.settings import ParallelSettings, TrainingSettings
from megatrain.errors import InputError
from megatrain.utils.wording import counted

DEFAULT_MICRO_BATCH = 8


def settle_batch_sizes(
    choices: Choices, all_ranks: int, ranks_for_a_sample: int, fallback: Choice | None, binding: bool, usual_micro: int
) -> dict[str, int]:
    """The three sizes by name.

    `fallback` is the global batch of a preset or, when `binding`, of the run being resumed. A resumed run keeps its
    global batch unless the user sets that very value: the other factors change with the layout, and the curve must not.
    """
    ranks = all_ranks // ranks_for_a_sample
    in_words = counted(ranks, "data-parallel rank" if ranks < all_ranks else "rank")
    total, micro, passes = map(choices.get, ["global_batch_size", "micro_batch_size", "gradient_accumulation_steps"])
    if total is None and (binding or passes is None):
        total = fallback
    if total is None:
        size, count = micro.value if micro else usual_micro, passes.value if passes else 1
    else:
        size, count = _divide(total, micro, passes, ranks, in_words, usual_micro)
    return {"global_batch_size": size * count * ranks, "micro_batch_size": size, "gradient_accumulation_steps": count}


def describe_batch(training: TrainingSettings, parallel: ParallelSettings) -> str:
    total, micro, passes = training.global_batch_size, training.micro_batch_size, training.gradient_accumulation_steps
    ranks = "data-parallel ranks" if parallel.ranks_for_a_sample > 1 else "ranks"
    return f"{total} = micro-batch {micro} x accumulation {passes} x {ranks} {total // (micro * passes)}"


def _divide(
    total: Choice, micro: Choice | None, passes: Choice | None, ranks: int, in_words: str, usual_micro: int
) -> tuple[int, int]:
    share = total.value // ranks if total.value % ranks == 0 else 0
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    fitting = [
        size for size in sizes if (not micro or size == micro.value) and (not passes or size * passes.value == share)
    ]
    if fitting:
        size = max((size for size in fitting if size <= usual_micro), default=fitting[0])
        return size, share // size

    factors = [choice for choice in (micro, passes) if choice]
    unit = ranks * (micro.value if micro else 1) * (passes.value if passes else 1)
    product = " x ".join([*map(str, factors), in_words])
    if micro and passes:
        problem, totals = f"{total} is not {product} = {unit}", [unit]
    else:
        lower = total.value // unit * unit
        problem, totals = f"{total} is not a multiple of {product}", [size for size in (lower, lower + unit) if size]
    ways = [f"a global batch of {' or '.join(map(str, totals))}"]
    if sizes:
        size = max(size for size in sizes if size <= (micro.value if micro else usual_micro))
        ways.insert(0, f"a micro-batch of {size}" + (f" with {share // size} accumulation steps" if passes else ""))
    raise InputError(f"{problem}; try {', or '.join(ways)}")
