"""`megatrain evaluate`."""

import json
import sys
from contextlib import redirect_stdout

from torch import nn
from torch.utils.data import default_collate
from tqdm import tqdm

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import StoredModel, innermost
from megatrain.commands.load_model import open_for_command
from megatrain.config.checks import check_benchmark_flags
from megatrain.config.options import Choices, build, refuse_any
from megatrain.config.settings import BenchmarkSettings, DataSettings
from megatrain.config.tools import EvaluateSettings, OutputSettings
from megatrain.contracts import Evaluation
from megatrain.convert.loading import open_weights
from megatrain.data.batches import BatchSharder
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.distributed.ranks import Ranks, join
from megatrain.distributed.timeouts import limit_waiting
from megatrain.engine.objective import Replicas
from megatrain.errors import InputError
from megatrain.models.model_source import UsersSource
from megatrain.storage.paths import path_of
from megatrain.tasks.evaluation import open_eval_set
from megatrain.tasks.harness.benchmarks import Benchmarks
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.registry import has_reference
from megatrain.tasks.table_task import ComparingTask
from megatrain.training.callbacks.reference_scores import add_stored_reference
from megatrain.training.context import Context
from megatrain.training.replica import is_worth_dividing, load_replica
from megatrain.training.sources import open_reference
from megatrain.training.user_code import phases_of
from megatrain.training.validation.sets import ScoredSet
from megatrain.utils import hardware
from megatrain.utils.files import check_output, finite, write_output
from megatrain.utils.importing import import_named
from megatrain.utils.kernels import using_kernels


def run(choices: Choices) -> None:
    settings = build(EvaluateSettings, choices)
    asked = build(BenchmarkSettings, choices)
    check_benchmark_flags(choices)
    if not (settings.data or asked.eval_tasks):
        raise InputError("there is nothing to score; give --data FILE, or --eval-tasks")
    if not settings.data:
        refuse_any(choices, ["task", "predictions", "reference", "stride"], "is for a file; add --data")
    limit_waiting(None)
    ranks = join()
    hardware.share_cores(ranks.local_size)

    def say(line: str) -> None:
        if ranks.is_first:
            print(line, file=sys.stderr)

    output = path_of(settings.predictions) if settings.predictions else None
    if output and settings.data:
        check_output(output, "--predictions", [settings.data])
    with using_kernels(), redirect_stdout(sys.stderr):  # whatever the user's code prints
        stored, tokenizer = open_for_command(settings.load, choices, ranks)
        with ranks.together():
            eval_set = open_eval_set(choices, settings.data, stored, tokenizer, say) if settings.data else None
            benchmarks = _benchmarks(asked, settings, stored, tokenizer) if asked.eval_tasks else None
        if eval_set and isinstance(eval_set.task, ComparingTask):
            reference = _reference(settings, stored, tokenizer, ranks)
            reference.take_layers(stored.model_settings.named_layers)
            dtype, rows = hardware.DTYPES[settings.precision], eval_set.held_out.data
            add_stored_reference(eval_set.task, rows, reference, dtype, ranks, settings.micro_batch_size)
        else:
            refuse_any(choices, ["reference"], "is for --task dpo; remove it")
        with ranks.together():
            model = _model(stored, settings, ranks)
        task, collate = (eval_set.task, eval_set.collate) if eval_set else (LanguageModelling(), default_collate)
        passes = -(-len(eval_set.held_out.data) // (settings.micro_batch_size * ranks.size)) if eval_set else None
        with tqdm(total=passes, disable=None if ranks.is_first else True, leave=False) as bar:
            engine = Replicas(model, phases_of(task, model), ranks, bar.update)
            sharder = BatchSharder(ranks, settings.micro_batch_size, collate)
            context = Context(tokenizer, None, None, sharder, model, task, engine)
            spelling = tokenizer if eval_set and eval_set.counts_bytes else None
            evaluation = ScoredSet(eval_set.held_out, context, spelling).score() if eval_set else Evaluation({})
            scores = evaluation.scores | (benchmarks.scores(context, say) if benchmarks else {})
    if not ranks.is_first:
        return
    results = scores | ({"total": eval_set.total} if eval_set else {})
    lines = (f"{name}: {value:,}" if name == "total" else f"{name}: {value:.4f}" for name, value in results.items())
    predictions = [finite(prediction) for prediction in evaluation.predictions]
    as_lines = "".join(json.dumps(prediction) + "\n" for prediction in predictions)
    if scores or output:
        print(json.dumps(finite(results)) if settings.json else "\n".join(lines))
    else:  # the file has no labels, so its predictions are all that there is to show
        print(json.dumps(results | {"predictions": predictions}) if settings.json else as_lines.rstrip("\n"))
    if output:
        if not predictions:
            raise InputError("this task makes no predictions; leave out --predictions")
        write_output(output, as_lines.encode(), "--predictions", build(OutputSettings, choices).overwrite)


def _benchmarks(
    asked: BenchmarkSettings, settings: EvaluateSettings, stored: StoredModel, tokenizer: Tokenizer | None
) -> Benchmarks:
    if not stored.predicts_next_tokens:
        raise InputError(f"--eval-tasks needs a model that predicts each next token, and {stored.name} is none")
    length = settings.seq_length or stored.settings.get("max_position_embeddings") or DataSettings().seq_length
    return Benchmarks(asked, tokenizer, length, settings.micro_batch_size, stored.generation or {})


def _reference(
    settings: EvaluateSettings, stored: StoredModel, tokenizer: Tokenizer | None, ranks: Ranks
) -> StoredModel:
    if settings.reference:
        reference, _ = open_weights(settings.reference, "--reference", ranks)
        if tokenizer and (theirs := reference.tokenizer()) and not tokenizer.agrees_with(theirs):
            raise InputError(f"--reference {settings.reference} has another tokenizer than {stored.name}; give another")
        return reference
    checkpoint = innermost(stored)
    if not isinstance(checkpoint, Checkpoint) or checkpoint.is_copy or not has_reference(stored.settings.get("task")):
        raise InputError(
            f"this task compares {stored.name} with the model that it began as; name that with --reference"
        )
    return open_reference(checkpoint, ranks).model


def _model(stored: StoredModel, settings: EvaluateSettings, ranks: Ranks) -> nn.Module:
    source = UsersSource(import_named(settings.model, "--model")) if settings.model else stored.model_source
    if not source.is_buildable:
        raise InputError(f"{stored.name} holds a model of your own; say what builds it, with --model FILE.py:NAME")
    dtype = hardware.DTYPES[settings.precision]
    # Ranks that divide the weights must use the same layers, which is known of a user's model only after ZeRO-3.
    keeps_in_step = not settings.model or stored.settings.get("zero_stage") == 3
    if is_divided := keeps_in_step and is_worth_dividing(stored, dtype, ranks):
        hardware.return_freed_memory()
    else:
        hardware.keep_freed_memory()
    return load_replica(stored, dtype, ranks, is_divided, source)
