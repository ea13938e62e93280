"""`megatrain preprocess`."""

import json
import os
from dataclasses import asdict

from megatrain.config.options import Choices, build
from megatrain.config.settings import TextSettings, TokenizerSettings
from megatrain.config.tools import OutputSettings, PreprocessSettings
from megatrain.data.folders import find_files
from megatrain.data.text.indexed import pair_of
from megatrain.data.text.preprocess import Tokenising, characters_of, usable_cores
from megatrain.data.text.shard_jobs import Output, tokenise_files
from megatrain.data.tokenizers.adding import with_chat_tokens
from megatrain.data.tokenizers.findings import Findings
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.data.tokenizers.loading import open_tokenizer, record_path, record_tokenizer, recorded_tokenizer
from megatrain.distributed.launch import rank_variables
from megatrain.errors import InputError
from megatrain.storage.paths import is_file, is_remote, is_url, path_of
from megatrain.utils.files import check_output, would_replace, writing_to
from megatrain.utils.reading import print_note


def run(choices: Choices) -> None:
    settings = build(PreprocessSettings, choices)
    text = build(TextSettings, choices)
    if is_url(settings.output_prefix) and settings.output_prefix.count("/") < 3:
        raise InputError(f"--output-prefix {settings.output_prefix} is a whole bucket; add a name, as in /tokens")
    files = find_files(settings.input)
    naming = build(TokenizerSettings, choices)
    tokenizer = open_tokenizer(naming, lambda: characters_of(files, text)) or ByteTokenizer()
    tokenizer = with_chat_tokens(tokenizer, naming)
    if settings.append_eod and tokenizer.eod is None:
        raise InputError("this tokenizer has no end-of-document token; leave out --append-eod")

    prefix = path_of(f"{settings.output_prefix}_{text.json_key}_document")
    overwrite = build(OutputSettings, choices).overwrite
    for output in filter(is_file, [*pair_of(prefix), record_path(prefix)]):
        check_output(output, "--output-prefix", [*files, naming.tokenizer or ""])
    if not overwrite and (earlier := recorded_tokenizer(prefix)) and not earlier.agrees_with(tokenizer):
        raise would_replace(record_path(prefix), "--output-prefix")
    launched = {**os.environ, **rank_variables(os.environ)}
    rank, ranks = int(launched.get("RANK", 0)), int(launched.get("WORLD_SIZE", 1))
    workers = settings.workers or max(1, usable_cores() // int(launched.get("LOCAL_WORLD_SIZE", 1)))
    how = Tokenising(text, tokenizer, settings.append_eod, workers)
    destination, findings = Output(prefix, overwrite, settings.keep_shards, rank, ranks), Findings()
    with writing_to(prefix, "--output-prefix"):
        if (tally := tokenise_files(files, how, destination, findings)) is None:
            return
        record_tokenizer(prefix, tokenizer)
    for fact in findings.facts("time"):
        print_note(fact)

    if settings.json:
        print(json.dumps({"prefix": str(prefix), "vocab_size": tokenizer.vocab_size, **asdict(tally)}))
    else:
        form = ".shards" if settings.keep_shards or is_remote(prefix) else ".bin and .idx"
        print(
            f"wrote {prefix}{form}: {tally.documents:,} documents ({tally.empty_documents:,} empty), "
            f"{tally.tokens:,} tokens\ntrain with --data-path {prefix}"
        )
