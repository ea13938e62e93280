"""`megatrain evaluate`."""

import json
import math
import sys
from contextlib import nullcontext, redirect_stdout

from torch import nn
from tqdm import tqdm

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.resolve import stored_model_settings
from megatrain.config.tools import EvaluateSettings, OutputSettings
from megatrain.convert.loading import blank_model, model_of
from megatrain.data.batches import BatchSharder
from megatrain.distributed.ranks import Ranks, join
from megatrain.engine.gathering import divide, large_parameters
from megatrain.engine.objective import Replicas
from megatrain.engine.user_model import cast_at_the_borders
from megatrain.errors import InputError
from megatrain.models.deferred import DeferredWeights
from megatrain.storage.paths import path_of
from megatrain.tasks.evaluation import open_eval_set
from megatrain.tasks.user_task import import_named
from megatrain.training.context import Context
from megatrain.training.user_code import UserCode
from megatrain.utils import hardware
from megatrain.utils.files import check_output, finite, write_output
from megatrain.utils.kernels import using_kernels

_MOST_BYTES_HELD_WHOLE = 2**30  # gathering a smaller model's weights for each pass would cost more than it saves


def run(choices: Choices) -> None:
    settings = build(EvaluateSettings, choices)
    ranks = join()
    hardware.share_cores(ranks.local_size)

    def say(line: str) -> None:
        if ranks.is_first:
            print(line, file=sys.stderr)

    output = path_of(settings.predictions) if settings.predictions else None
    if output:
        check_output(output, "--predictions", [settings.data])
    with using_kernels(), redirect_stdout(sys.stderr):  # whatever the user's code prints
        stored, tokenizer = open_for_command(settings.load, choices, ranks)
        with ranks.together():
            eval_set = open_eval_set(choices, stored, tokenizer, say)
            model = _model(stored, settings, ranks).to(ranks.device).eval()
        passes = -(-len(eval_set.data) // (settings.micro_batch_size * ranks.size))
        with tqdm(total=passes, disable=None if ranks.is_first else True, leave=False) as bar:
            engine = Replicas(model, UserCode(task=eval_set.task).phases_of(model), ranks, bar.update)
            sharder = BatchSharder(ranks, settings.micro_batch_size, eval_set.collate)
            evaluation = Context(tokenizer, None, None, model, eval_set.task, engine, sharder).evaluate(eval_set.data)
    if not ranks.is_first:
        return
    results = {**evaluation.scores, "total": eval_set.total}
    lines = (f"{name}: {value:,}" if name == "total" else f"{name}: {value:.4f}" for name, value in results.items())
    predictions = [finite(prediction) for prediction in evaluation.predictions]
    as_lines = "".join(json.dumps(prediction) + "\n" for prediction in predictions)
    if evaluation.scores or output:
        print(json.dumps(finite(results)) if settings.json else "\n".join(lines))
    else:  # the file has no labels, so its predictions are all that there is to show
        print(json.dumps(results | {"predictions": predictions}) if settings.json else as_lines.rstrip("\n"))
    if output:
        if not predictions:
            raise InputError("this task makes no predictions; leave out --predictions")
        write_output(output, as_lines.encode(), "--predictions", build(OutputSettings, choices).overwrite)


def _is_divided(stored: StoredModel, settings: EvaluateSettings, ranks: Ranks) -> bool:
    """Return whether the ranks divide the weights.

    They must then all use the same layers, which is known of a user's model only if it was trained under ZeRO-3.
    """
    size = sum(map(math.prod, stored.shapes().values())) * hardware.DTYPES[settings.precision].itemsize
    keeps_in_step = not settings.model or stored.settings.get("zero_stage") == 3
    return ranks.size > 1 and size > _MOST_BYTES_HELD_WHOLE and keeps_in_step


def _model(stored: StoredModel, settings: EvaluateSettings, ranks: Ranks) -> nn.Module:
    if not (settings.model or stored.is_built_in or stored.transformers_config):
        raise InputError(f"{stored.name} holds a model of your own; say what builds it, with --model FILE.py:NAME")
    if is_divided := _is_divided(stored, settings, ranks):
        hardware.return_freed_memory()
    else:
        hardware.keep_freed_memory()
    code = UserCode(model=import_named(settings.model, "--model")) if settings.model else None
    deferred = DeferredWeights(skips_draws=code is None)
    with deferred if is_divided or code is None else nullcontext():
        seed = stored.settings.get("seed", 0)
        model = code.build_model(stored_model_settings(stored.settings), seed) if code else blank_model(stored)
    deferred.settle(model)
    model_of(stored, model, without=large_parameters(model) if is_divided else frozenset())
    dtype = hardware.DTYPES[settings.precision]
    if is_divided:
        divide(model, stored, dtype, ranks)
        stored.close()
    if is_divided or settings.precision != "fp32":
        for parameter in model.parameters():  # buffers, such as rotary frequencies, keep their digits
            parameter.data = parameter.data.to(dtype)
    if settings.precision != "fp32" and not stored.is_built_in:
        cast_at_the_borders(model, dtype)
    return model
