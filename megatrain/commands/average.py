"""`megatrain average`."""

import json
import sys
from pathlib import Path

from megatrain.checkpoint.finding import is_checkpoint
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.options import Choices, build
from megatrain.config.tools import AverageSettings, WeightsSettings
from megatrain.convert.averaging import Average, write_average
from megatrain.convert.loading import open_weights
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import path_of
from megatrain.utils.files import writing_to
from megatrain.utils.wording import counted


def run(choices: Choices) -> None:
    settings = build(AverageSettings, choices)
    names = [name for source in settings.sources for name in _checkpoints_of(source, settings.last)]
    if len(set(names)) < 2:
        raise InputError("an average needs two checkpoints or more; name them, or a run with --last N")
    weights = settings.weights or [1.0] * len(names)
    if len(weights) != len(names) or not any(weights):
        raise InputError(
            f"{choices['weights']} must have a number for each of the {len(names)} models, and one above 0"
        )
    output = path_of(settings.output).resolve()
    _check_output(output, settings.output)

    models = []
    for name in names:
        model, damaged = open_weights(name, "the checkpoint", Ranks(), build(WeightsSettings, choices).ema)
        models.append(model)
        for damage in damaged.values():
            print(f"warning: {damage}", file=sys.stderr)
    average = Average(models, weights)
    with writing_to(output, "--output"):
        write_average(average, output)
    if settings.json:
        print(json.dumps({"output": settings.output, "sources": average.sources(Ranks())}))
    else:
        print(
            f"wrote {settings.output}: the average of",
            *(f"  {share:.4g} x {model.describe()}" for model, share in average.parts),
            sep="\n",
        )


def _checkpoints_of(source: str, last: int | None) -> list[str]:
    if not last:
        return [source]
    steps = RunFolder(source).steps()
    if not steps:
        raise InputError(f"--last takes run folders, and {source} has no checkpoints in it; check the path")
    if len(steps) < last:
        raise InputError(
            f"--last {last} needs a run with so many, and {source} has {counted(len(steps), 'checkpoint')}; "
            "lower it, or train with a smaller --save-interval and a larger --keep-last"
        )
    return [str(folder) for folder in reversed(steps[:last])]


def _check_output(output: Path, name: str) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {name} exists and is not an empty folder; remove it, or choose another")
    for parent in list(output.parents)[:2]:
        if is_checkpoint(parent) or (RunFolder(parent).has_saved() and RunFolder(parent).writes(output)):
            raise InputError(f"--output {name} would be taken for a part of {parent}; choose another")
