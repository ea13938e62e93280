"""`megatrain evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from torch import nn
from tqdm import tqdm

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.resolve import stored_model_settings
from megatrain.config.tools import EvaluateSettings, OutputSettings
from megatrain.convert.loading import model_of
from megatrain.data.batches import BatchSharder
from megatrain.distributed.ranks import join
from megatrain.engine.objective import Replicas
from megatrain.engine.user_model import cast_at_the_borders
from megatrain.errors import InputError
from megatrain.tasks.evaluation import open_eval_set
from megatrain.tasks.user_task import import_named
from megatrain.training.context import Context
from megatrain.training.user_code import UserCode
from megatrain.utils import hardware
from megatrain.utils.files import check_output, finite, write_output
from megatrain.utils.kernels import using_kernels


def run(choices: Choices) -> None:
    settings = build(EvaluateSettings, choices)
    ranks = join()
    hardware.share_cores(ranks.local_size)
    hardware.keep_freed_memory()

    def say(line: str) -> None:
        if ranks.is_first:
            print(line, file=sys.stderr)

    output = Path(settings.predictions).expanduser() if settings.predictions else None
    if output:
        check_output(output, "--predictions", [settings.data])
    with using_kernels(), redirect_stdout(sys.stderr):  # whatever the user's code prints
        stored, tokenizer = open_for_command(settings.load, choices, ranks)
        with ranks.together():
            eval_set = open_eval_set(choices, stored, tokenizer, say)
            model = _model(stored, settings).to(ranks.device).eval()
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


def _model(stored: StoredModel, settings: EvaluateSettings) -> nn.Module:
    own = None
    if settings.model:
        own = UserCode(model=import_named(settings.model, "--model")).build_model(
            stored_model_settings(stored.settings), 0
        )
    elif not stored.is_built_in and not stored.transformers_config:
        raise InputError(f"{stored.name} holds a model of your own; say what builds it, with --model FILE.py:NAME")
    model = model_of(stored, own)
    dtype = hardware.DTYPES[settings.precision]
    if settings.precision != "fp32":
        for parameter in model.parameters():  # buffers, such as rotary frequencies, keep their digits
            parameter.data = parameter.data.to(dtype)
        if not stored.is_built_in:
            cast_at_the_borders(model, dtype)
    return model
