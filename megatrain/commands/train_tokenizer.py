"""`megatrain train-tokenizer`."""

import json
from pathlib import Path

from megatrain.config.options import Choices, build
from megatrain.config.settings import TextSettings
from megatrain.config.tools import OutputSettings, TrainTokenizerSettings
from megatrain.data.folders import find_files
from megatrain.data.tokenizers.kinds import SentencePieceTokenizer
from megatrain.data.tokenizers.training import train_sentencepiece
from megatrain.errors import InputError
from megatrain.storage.paths import path_of
from megatrain.utils.files import check_output, would_replace, write_output, writing_to


def run(choices: Choices) -> None:
    settings = build(TrainTokenizerSettings, choices)
    files = find_files(settings.input)
    output = path_of(settings.output)
    if output.suffix != ".model":
        raise InputError(f"--output {output} must end in .model; try {output}.model")
    overwrite = build(OutputSettings, choices).overwrite
    check_output(output, "--output", files)
    with writing_to(output, "--output"):
        if not overwrite and _is_another(output, settings.vocab_size):
            raise would_replace(output, "--output")
    tokenizer = train_sentencepiece(files, build(TextSettings, choices), settings)
    write_output(output, tokenizer.content(), "--output", overwrite)
    if settings.json:
        print(json.dumps({"output": str(output), "vocab_size": tokenizer.vocab_size}))
    else:
        print(f"wrote {output}, with {tokenizer.vocab_size:,} pieces; train with --tokenizer {output}")


def _is_another(output: Path, vocab_size: int) -> bool:
    """Return whether it is plain before training that the result will differ from the file that is there."""
    if not (output.exists() and output.stat().st_size):
        return False
    try:
        return SentencePieceTokenizer(output.read_bytes()).vocab_size != vocab_size
    except (RuntimeError, ValueError):
        return True
