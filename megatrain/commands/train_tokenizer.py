"""`megatrain train-tokenizer`."""

import json
from pathlib import Path

from megatrain.config.options import Choices, build
from megatrain.config.settings import TextSettings
from megatrain.config.tools import TrainTokenizerSettings
from megatrain.data.folders import find_files
from megatrain.data.tokenizer_training import train_sentencepiece
from megatrain.errors import InputError
from megatrain.files import write_atomically, writing_to


def run(choices: Choices) -> None:
    settings = build(TrainTokenizerSettings, choices)
    files, output = find_files(settings.input), Path(settings.output).expanduser()
    if output.suffix != ".model":
        raise InputError(f"--output {output} must end in .model; try {output}.model")
    with writing_to(output, "--output"):
        tokenizer = train_sentencepiece(files, build(TextSettings, choices), settings)
        write_atomically(output, tokenizer.content())
    if settings.json:
        print(json.dumps({"output": str(output), "vocab_size": tokenizer.vocab_size}))
    else:
        print(f"wrote {output}, with {tokenizer.vocab_size:,} pieces; train with --tokenizer {output}")
