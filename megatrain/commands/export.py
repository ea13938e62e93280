"""`megatrain export`."""

import json
import tempfile
from pathlib import Path

import torch

from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.tools import ExportSettings
from megatrain.convert.exporting import export
from megatrain.convert.families.own.family import MODELLING_FILE
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.copies import copy_file
from megatrain.storage.paths import is_remote, path_of
from megatrain.utils.files import writing_to
from megatrain.utils.hardware import DTYPES


def run(choices: Choices) -> None:
    settings = build(ExportSettings, choices)
    output = path_of(settings.output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {settings.output} exists and is not an empty folder; remove it, or choose another")
    model, tokenizer = open_for_command(settings.load, choices, Ranks())
    with (
        writing_to(output, "--output"),
        tempfile.TemporaryDirectory(".tmp", ".", None if is_remote(output) else output.parent) as folder,
    ):
        draft = Path(folder, "export")
        draft.mkdir()
        architecture = export(model, tokenizer, draft, DTYPES.get(settings.dtype) or getattr(torch, settings.dtype))
        if is_remote(output):
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):  # which makes it a model
                copy_file(file, output / file.name)
        else:
            draft.replace(output)
    if settings.json:
        print(json.dumps({"output": settings.output, "architecture": architecture, "tokenizer": tokenizer is not None}))
    else:
        print(f"wrote {settings.output}: a {architecture} with {'its' if tokenizer else 'no'} tokenizer")
        if (output / MODELLING_FILE.name).exists():
            print(f"its class is in {MODELLING_FILE.name} there, so load it with trust_remote_code=True")
