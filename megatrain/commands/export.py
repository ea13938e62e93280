"""`megatrain export`."""

import json
import os
import shutil
from pathlib import Path

from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.tools import ExportSettings
from megatrain.convert.exporting import export
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.utils.files import writing_to


def run(choices: Choices) -> None:
    settings = build(ExportSettings, choices)
    output = Path(settings.output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {settings.output} exists and is not an empty folder; remove it, or choose another")
    model, tokenizer = open_for_command(settings.load, choices, Ranks())
    draft = output.with_name(f".{output.name}.{os.getpid()}.tmp")
    try:
        with writing_to(draft / "config.json", "--output"):
            architecture = export(model, tokenizer, draft)
            draft.replace(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if settings.json:
        print(json.dumps({"output": settings.output, "architecture": architecture, "tokenizer": tokenizer is not None}))
    else:
        print(f"wrote {settings.output}: a {architecture} with {'its' if tokenizer else 'no'} tokenizer")
