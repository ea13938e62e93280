"""`megatrain preprocess`."""

import json
from dataclasses import asdict
from pathlib import Path

from megatrain.config.options import Choices, build
from megatrain.config.settings import TextSettings, TokenizerSettings
from megatrain.config.tools import OutputSettings, PreprocessSettings
from megatrain.data.folders import find_files
from megatrain.data.text.indexed import pair_of
from megatrain.data.text.preprocess import characters_of, tokenise_files
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.data.tokenizers.loading import open_tokenizer, record_path, record_tokenizer, recorded_tokenizer
from megatrain.errors import InputError
from megatrain.utils.files import check_output, would_replace, writing_to


def run(choices: Choices) -> None:
    settings = build(PreprocessSettings, choices)
    text = build(TextSettings, choices)
    files = find_files(settings.input)
    naming = build(TokenizerSettings, choices)
    tokenizer = open_tokenizer(naming, lambda: characters_of(files, text)) or ByteTokenizer()
    if settings.append_eod and tokenizer.eod is None:
        raise InputError("this tokenizer has no end-of-document token; leave out --append-eod")

    prefix = Path(f"{settings.output_prefix}_{text.json_key}_document").expanduser()
    overwrite = build(OutputSettings, choices).overwrite
    for output in [*pair_of(prefix), record_path(prefix)]:
        check_output(output, "--output-prefix", [*files, naming.tokenizer or ""])
    if not overwrite and (earlier := recorded_tokenizer(prefix)) and not earlier.agrees_with(tokenizer):
        raise would_replace(record_path(prefix), "--output-prefix")
    with writing_to(prefix, "--output-prefix"):
        tally = tokenise_files(files, text, tokenizer, prefix, settings.append_eod, settings.workers, overwrite)
        record_tokenizer(prefix, tokenizer)

    if settings.json:
        print(json.dumps({"prefix": str(prefix), "vocab_size": tokenizer.vocab_size, **asdict(tally)}))
    else:
        print(
            f"wrote {prefix}.bin and .idx: {tally.documents:,} documents ({tally.empty_documents:,} empty), "
            f"{tally.tokens:,} tokens\ntrain with --data-path {prefix}"
        )
