"""`megatrain export`."""

import json
import tempfile
from pathlib import Path

import torch

from megatrain.checkpoint.atomic import atomic_for
from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.tools import ExportSettings
from megatrain.convert.adapters.exporting import export_adapter
from megatrain.convert.adapters.writing import ADAPTER_CONFIG
from megatrain.convert.exporting import export
from megatrain.convert.families.own.sources import MODELLING_FILE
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
        dtype = DTYPES.get(settings.dtype) or getattr(torch, settings.dtype)
        if settings.adapter:
            written = export_adapter(model, tokenizer, draft, dtype, str(output))
        else:
            written = export(model, tokenizer, draft, dtype)
        if is_remote(output):
            atomic.copy(draft, output, last=ADAPTER_CONFIG if settings.adapter else "config.json")
        else:
            draft.replace(output)
    if settings.json:
        facts = {"base" if settings.adapter else "architecture": written, "tokenizer": tokenizer is not None}
        print(json.dumps({"output": settings.output, **facts}))
    elif settings.adapter:
        print(f"wrote {settings.output}: a LoRA adapter for {written}")
    else:
        print(f"wrote {settings.output}: a {written} with {'its' if tokenizer else 'no'} tokenizer")
        if (output / MODELLING_FILE.name).exists():
            print(f"transformers has no such class, so load its {MODELLING_FILE.name} with trust_remote_code=True")
