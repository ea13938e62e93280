"""`megatrain export`."""

import json
import tempfile
from pathlib import Path

import torch

from megatrain.checkpoint.atomic import atomic_for
from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.tools import ExportSettings
from megatrain.convert.exporting import export
from megatrain.convert.families.own.family import MODELLING_FILE
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import is_remote, path_of
from megatrain.utils.files import writing_to
from megatrain.utils.hardware import DTYPES


def run(choices: Choices) -> None:
    settings = build(ExportSettings, choices)
    output = path_of(settings.output).resolve()
    if is_remote(output) and not output.name:
        raise InputError(f"--output {settings.output} is a whole bucket; name a folder in it")
    atomic = atomic_for(output)
    if output.exists() and not atomic.is_draft(output) and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {settings.output} exists and is not an empty folder; remove it, or choose another")
    model, tokenizer = open_for_command(settings.load, choices, Ranks())
    beside = None if is_remote(output) else output.parent
    with writing_to(output, "--output"), tempfile.TemporaryDirectory(".tmp", ".", beside) as folder:
        (draft := Path(folder, "export")).mkdir()
        architecture = export(model, tokenizer, draft, DTYPES.get(settings.dtype) or getattr(torch, settings.dtype))
        if is_remote(output):
            atomic.copy(draft, output, last="config.json")
        else:
            draft.replace(output)
    if settings.json:
        print(json.dumps({"output": settings.output, "architecture": architecture, "tokenizer": tokenizer is not None}))
    else:
        print(f"wrote {settings.output}: a {architecture} with {'its' if tokenizer else 'no'} tokenizer")
        if (output / MODELLING_FILE.name).exists():
            print(f"transformers has no such class, so load its {MODELLING_FILE.name} with trust_remote_code=True")
