"""Turns a `datasets.Dataset` or `DatasetDict` of text or rows into a folder, which is then read as any other."""

import shutil
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatrain.storage.caches import cache_folder
from megatrain.utils.files import json_digest, writing_to


def is_raw_dataset(value: Any) -> bool:
    """Return whether a value is such a data set, and does not already hold the `tokens` of a batch."""
    library = sys.modules.get("datasets")  # which whoever has one has imported
    if not isinstance(value, (getattr(library, "Dataset", ()), getattr(library, "DatasetDict", ()))):
        return False
    return not any("tokens" in each.column_names or each.format["type"] == "custom" for each in _splits(value).values())


def saved_folder(dataset: Any, cache: str | None) -> Path:
    """Save the data set into the cache, once for each of the library's fingerprints."""
    key = json_digest({str(name): each._fingerprint for name, each in _splits(dataset).items()})
    folder = Path(cache or cache_folder()).expanduser() / f"dataset-{key[:24]}"
    with writing_to(folder, "--data-cache-path"), FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".tmp"), ignore_errors=True)
            dataset.save_to_disk(draft)
            draft.rename(folder)
    return folder


def _splits(dataset: Any) -> dict[str, Any]:
    return dataset if isinstance(dataset, dict) else {"": dataset}
