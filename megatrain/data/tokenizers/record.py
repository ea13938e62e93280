"""The file beside an indexed dataset that says which tokenizer made it. Megatron's two files have no room for that."""

import base64
import json
from pathlib import Path

from megatrain.data.text.indexed import pair_of
from megatrain.data.tokenizers.kinds import KINDS, CharTokenizer, Tokenizer
from megatrain.errors import InputError
from megatrain.utils.files import file_digest, write_json

FORMAT_VERSION = 2  # version 1 is PREFIX.characters.json, which only a char tokenizer had


def record_path(prefix: Path) -> Path:
    return Path(f"{prefix}.tokenizer.json")


def record_tokenizer(prefix: Path, tokenizer: Tokenizer) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "index_sha256": file_digest(pair_of(prefix)[1]),
        "kind": tokenizer.kind,
        "content": base64.b64encode(tokenizer.content()).decode(),
    }
    write_json(record_path(prefix), record)
    Path(f"{prefix}.characters.json").unlink(missing_ok=True)


def recorded_tokenizer(prefix: Path) -> Tokenizer | None:
    """Return None for a dataset that another program made, also if it has replaced one of ours."""
    path, first_version = record_path(prefix), Path(f"{prefix}.characters.json")
    try:
        if not path.exists():
            return CharTokenizer.from_content(first_version.read_bytes()) if first_version.exists() else None
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this megatrain reads up to {FORMAT_VERSION}; upgrade it"
            )
        if record["index_sha256"] != file_digest(pair_of(prefix)[1]):
            return None
        return KINDS[record["kind"]].from_content(base64.b64decode(record["content"]))
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"the tokenizer that is recorded beside {prefix} does not open ({error}); copy all the dataset's files "
            "again, or rebuild it with `preprocess`"
        ) from None
