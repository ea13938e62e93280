"""Asks `datasets` which files belong to which split.

The library is shown the names in a folder, and never the folder. So a bucket is listed once, a bracket in the folder's
name is no pattern, and no pattern can reach another folder or the network.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

Splits = dict[str, list[str]]  # each split's files, by their names inside the folder

_PROTOCOL = "megatrain-names"
_ROOT = f"{_PROTOCOL}://folder"


def splits_of(names: Collection[str]) -> Splits:
    """Return the splits that `load_dataset` finds among these files, which are none if no file is named as one."""
    from datasets.data_files import DEFAULT_PATTERNS_ALL, EmptyDatasetError, get_data_patterns

    gists = {name: _gist(name) for name in names}
    shown = set(gists.values())
    try:
        patterns = get_data_patterns(_ROOT, _showing(shown))
    except EmptyDatasetError:
        return {}
    if patterns == DEFAULT_PATTERNS_ALL:
        return {}
    found = {str(split): {name for each in own for name in matching(each, shown)} for split, own in patterns.items()}
    return {split: [name for name in names if gists[name] in own] for split, own in found.items()}


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that a card's pattern matches, in their own order."""
    from datasets.data_files import resolve_pattern

    try:
        found = set(resolve_pattern(pattern, _ROOT, download_config=_showing(names)))
    except FileNotFoundError:
        return []
    return [name for name in names if f"{_ROOT}/{name}" in found]


def splits_however_spelt(names: Collection[str]) -> Splits:
    """Like `splits_of`, but also for names such as `TestData.txt`, which the library would take for training data."""
    spelt = {name: respelt(name).replace("-of-", "_") for name in names}  # only the usual splits are wanted
    found = {split: set(own) for split, own in splits_of(set(spelt.values())).items()}
    return {split: [name for name in names if spelt[name] in own] for split, own in found.items()}


def uses_of(names: Collection[str]) -> dict[str, str]:
    """Return train, validation or test for each file that is named as one. A folder's name counts before a file's."""
    uses: dict[str, str] = {}
    while splits := splits_however_spelt([name for name in names if name not in uses]):
        uses |= {name: split for split, own in splits.items() for name in own}  # a held-out split comes last, and wins
    return uses


def split_for(use: str, splits: Iterable[str]) -> str | None:
    """Return the split that serves for training, validation or test."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = {str(split): own for split, own in SPLIT_KEYWORDS.items()}
    wanted = words[use.removesuffix("ing")] + (["eval", "evaluation"] if use == "validation" else [])
    named = {re.sub(r"[-_ ]+(set|data|split)$", "", respelt(split)).strip("_"): split for split in splits}
    return next((named[word] for word in wanted if word in named), None)


def respelt(name: str) -> str:
    """Return a name in the words that the library knows: `TestData` as `test_data`, and `holdout` as `test`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    name = re.sub(r"(?<![a-z])(held[-_]?out|hold[-_]?out|t10k|devtest)(?![a-z])", "test", name)
    name = re.sub(r"(?<![a-z])(train|training|valid|validation|val|dev|test|eval)(set|data|split)", r"\1_\2", name)
    return re.sub(r"(^|/)([a-z]+)$", r"\1\2_", name)  # it looks for a mark after the word


def _gist(name: str) -> str:
    """Return a name without what can't decide its split, so that the library's 50 searches have few names to try."""
    if name.startswith("data/") and "-of-" in name:  # any word may name such a shard's split
        return name
    return "/".join(re.sub("[0-9]+", "0", part) if _keywords().search(part) else "x" for part in name.split("/"))


@cache
def _keywords() -> re.Pattern[str]:
    from datasets.data_files import SPLIT_KEYWORDS

    return re.compile("|".join(word for words in SPLIT_KEYWORDS.values() for word in words))


def _showing(names: Collection[str]) -> Any:
    from datasets import DownloadConfig

    _register_file_system()
    return DownloadConfig(storage_options={_PROTOCOL: {"names": names}})


@cache
def _register_file_system() -> None:
    import fsspec

    class Names(fsspec.AbstractFileSystem):
        protocol = _PROTOCOL
        cachable = False

        def find(self, path: str, *args: Any, **keywords: Any) -> dict[str, Any]:
            return {f"folder/{name}": {"type": "file"} for name in self.storage_options["names"]}

        def info(self, path: str, **keywords: Any) -> dict[str, Any]:
            if path.removeprefix("folder/") not in self.storage_options["names"]:
                raise FileNotFoundError(path)
            return {"type": "file"}

    fsspec.register_implementation(_PROTOCOL, Names)
