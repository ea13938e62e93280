"""Reads the rows of Parquet and Arrow files as they were before Arrow stored them."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from megatrain.errors import InputError

ClassNames = dict[str, list[str]]  # of each column that is a ClassLabel

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 2**20  # without a buffer, Parquet is read a whole row group at a time


def read_columnar(
    path: Path,
    on_read: Callable[[int], Any] | None = None,
    column: str | None = None,
    declared: Mapping[str, Any] | None = None,
    classes: ClassNames | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the rows, a few at a time. If the file has the `column`, only that is read.

    The features that its data set has `declared` override the file's own. The names of its classes go into `classes`.
    """
    import pyarrow  # here, so that other files do not wait for it

    is_arrow = path.suffix.lower() == ".arrow"
    try:
        with path.open("rb") as file:
            schema, batches = _arrow_batches(file) if is_arrow else _parquet_batches(file, column)
            names = [column] if column and column in schema.names else schema.names
            features = _features(schema, names) | labels_among(declared)
            if classes is not None:
                classes |= {name: each.names for name, each in labels_among(features).items()}
            used = 0
            for batch in batches:
                for row in batch.select(names).to_pylist(maps_as_pydicts="strict"):
                    yield {name: decoded(value, features.get(name)) for name, value in row.items()}
                if on_read and file.tell() > used:
                    on_read(file.tell() - used)
                    used = file.tell()
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is no whole {'Arrow' if is_arrow else 'Parquet'} file ({error}); copy it again"
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} does not hold what its features say ({error}); write it again") from None


def labels_among(features: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: each for name, each in (features or {}).items() if _kind(each) == "ClassLabel"}


def decoded(value: Any, feature: Any) -> Any:
    """Return a class as its name, or None for -1, a `Json` feature parsed, and a struct without its nulls.

    Arrow gives each struct the keys of all the others, as nulls. Pictures and audio are not decoded, since they may
    name any file or URL.
    """
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: decoded(item, fields.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [decoded(item, getattr(feature, "feature", None)) for item in value]
    if feature is None or value is None:
        return value
    if _kind(feature) == "ClassLabel" and isinstance(value, int):
        return None if value == -1 else feature.int2str(value)
    # The library's own parser is inexact: it reads 0.3 as 0.30000000000000004.
    return json.loads(value) if _kind(feature) == "Json" else value


def _kind(feature: Any) -> str:
    return getattr(feature, "_type", "")


def _features(schema: Any, names: list[str]) -> dict[str, Any]:
    """Ask `datasets` what the columns mean, unless they can only be plain values."""
    types = {name: str(schema.field(name).type) for name in names}
    is_described = b"huggingface" in (schema.metadata or {})
    coded = [name for name, kind in types.items() if "arrow.json" in kind or (is_described and "int" in kind)]
    if not coded:
        return {}
    import pyarrow
    from datasets import Features

    return dict(Features.from_arrow_schema(pyarrow.schema(map(schema.field, coded), schema.metadata)))


def _arrow_batches(file: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    import pyarrow

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    whole = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    parts = (each.slice(start, _ROWS_AT_ONCE) for each in whole for start in range(0, len(each), _ROWS_AT_ONCE))
    return reader.schema, parts


def _parquet_batches(file: IO[bytes], column: str | None) -> tuple[Any, Iterator[Any]]:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = [column] if column in parquet.schema_arrow.names else None
    return parquet.schema_arrow, parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
