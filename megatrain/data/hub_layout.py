"""Finds a split's files in a data set of Hugging Face: a folder from `save_to_disk`, or a repository of shards.

Only their listings and the card's header are read, so no script of a data set runs.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatrain.data.splits import split_named, split_of
from megatrain.errors import InputError
from megatrain.storage.paths import exists, is_file, is_url, matching_files, path_of
from megatrain.utils.reading import print_note, read_lines, suffix_of

SHARD_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_SHARDS = ("dataset_info.json", "dataset_infos.json", "requirements.txt", "license.txt", "readme.txt")
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories"}
_LONGEST_HEADER = 2**22

Splits = dict[str, list[str]]  # each split's files, as names or patterns inside the folder


@dataclass(frozen=True)
class HubDataset:
    name: str
    folder: Path
    splits: Splits
    chosen: str | None  # the split that the name asks for

    @classmethod
    def open(cls, name: str) -> "HubDataset | None":
        """Open FOLDER, FOLDER#CONFIGURATION, FOLDER#CONFIGURATION:SPLIT or FOLDER#:SPLIT, if it is such a data set."""
        has_choice = "#" in name and (is_url(name) or not exists(path_of(name)))
        place, _, choice = name.rpartition("#") if has_choice else (name, "", "")
        configuration, _, split = choice.partition(":")
        folder = path_of(place)
        if not folder.is_dir():
            return None
        card = _card_of(folder)
        if (splits := _saved_splits(folder)) is None and card.get("configs"):
            splits = _configured_splits(place, folder, card["configs"], configuration)
        elif configuration:
            raise InputError(
                f"{place} has no configuration {configuration}; leave it out, as in {place}#:{split or configuration}"
            )
        elif splits is None and (has_choice or card.keys() & _CARD_KEYS or name.startswith("hf://")):
            splits = splits_by_name(folder)
        return None if splits is None else cls(place, folder, splits, split or None)

    def split_for(self, use: str) -> str | None:
        """Return the split to take for `use`, which is training, validation or test. One with no name serves any."""
        named = (name for name in self.splits if not name or split_named(name.lower()) == use)
        return self.chosen or next(named, None)

    def held_out_split(self) -> str | None:
        """Return the validation split that goes with the training split, unless the name has chosen one itself."""
        return None if self.chosen else self.split_for("validation") or None

    def files(self, use: str) -> list[Path]:
        if (split := self.split_for(use)) is None or split not in self.splits:
            known = ", ".join(filter(None, self.splits)) or "no named ones"
            hint = f"; name a whole split, as in {self.name}#:SPLIT" if any(self.splits) else ""
            raise InputError(f"{self.name} has no {split or use} split, but {known}{hint}")
        files = []
        for inner in self.splits[split]:
            if inner.startswith("/") or ".." in inner.split("/") or is_url(inner):
                raise InputError(f"{self.name} names files outside its folder; name those files yourself")
            found = (
                _matching(self.folder, inner)
                if re.search(r"[*?[]", inner) and not is_file(self.folder / inner)
                else [self.folder / inner]
            )
            if not found:
                raise InputError(f"{self.name} has no {inner}, which its card names; copy it again")
            files += found
        if not files:
            raise InputError(
                f"{self.name} has no Parquet, JSON, Arrow or text shards; megatrain runs no data set's script"
            )
        return files


def splits_by_name(folder: Path, inner: str = "") -> Splits:
    """Return the shards below a folder, by the split that their paths name."""
    splits: Splits = {}
    for file in _matching(folder, f"{inner}**/*"):
        if suffix_of(file) in SHARD_SUFFIXES and file.name.lower() not in _NOT_SHARDS:
            name = str(file).removeprefix(str(folder)).lstrip("/")
            splits.setdefault(split_of(Path(name.removeprefix(inner))) or "", []).append(name)
    if len(splits) > 1 and (unnamed := splits.pop("", None)):
        if "training" in splits:
            few = ", ".join(unnamed[:4]) + (", ..." if len(unnamed) > 4 else "")
            print_note(f"{folder} has a training split, so files of no split are left out: {few}")
        splits.setdefault("training", unnamed)
    return {name.removesuffix("ing"): files for name, files in splits.items()} or {"": []}


def _matching(folder: Path, pattern: str) -> list[Path]:
    escaped = str(folder) if is_url(str(folder)) else re.sub(r"([*?[])", r"[\1]", str(folder))
    return matching_files(f"{escaped}/{pattern}")


def _saved_splits(folder: Path) -> Splits | None:
    try:
        if is_file(folder / "dataset_dict.json"):
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {name: [f"{name}/{file}" for file in _saved_files(folder / name)] for name in names}
        is_saved = is_file(folder / "state.json") and is_file(folder / "dataset_info.json")
        return {"": _saved_files(folder)} if is_saved else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} is no whole folder of save_to_disk ({error!r}); save or copy it again") from None


def _saved_files(folder: Path) -> list[str]:
    return [each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]


def _card_of(folder: Path) -> dict[str, Any]:
    """Return the YAML header of README.md."""
    path = folder / "README.md"
    if not is_file(path):
        return {}
    header = ""
    for number, line in read_lines(path, _LONGEST_HEADER):
        if (line.strip() == "---") == (number > 1) or len(header) > _LONGEST_HEADER:
            break
        header += line
    try:
        card = yaml.safe_load(header)
    except (yaml.YAMLError, RecursionError):
        if re.search(r"^configs:", header, re.MULTILINE):
            raise InputError(f"the header of {path} is not valid YAML; mend it") from None
        return {}
    return card if isinstance(card, dict) else {}


def _configured_splits(name: str, folder: Path, listed: Any, wanted: str) -> Splits:
    try:
        configurations = {each["config_name"]: each for each in listed}
        usual = [name for name, each in configurations.items() if each.get("default") or name == "default"]
        wanted = wanted or next(iter(usual or (configurations if len(configurations) == 1 else [""])))
        if wanted not in configurations:
            known = ", ".join(list(map(str, configurations))[:20])
            raise InputError(
                f"{name} has the configurations {known}; choose one, as in {name}#{next(iter(configurations))}"
            )
        chosen = configurations[wanted]
        inner = f"{chosen['data_dir'].rstrip('/')}/" if chosen.get("data_dir") else ""
        if not (entries := chosen.get("data_files")):
            return splits_by_name(folder, inner)
        splits: Splits = {}
        for entry in _as_list(entries):
            split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            splits.setdefault(split, []).extend(inner + path for path in _as_list(paths))
        return splits
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"the configs in {folder / 'README.md'} can't be read ({error!r}); name the files instead"
        ) from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
