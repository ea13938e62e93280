"""Finds a split's files in a data set of Hugging Face: a folder from `save_to_disk`, or a folder of shards.

`datasets` decides the splits from the card and the files' names. Nothing else is read, so no script of a data set runs.
"""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.data.cards import Configuration, configuration_in, read_card
from megatrain.data.listing import by_name, few, visible_files
from megatrain.data.splits import Splits, matching, split_for, splits_however_spelt, splits_of, uses_of
from megatrain.errors import InputError
from megatrain.storage.paths import exists, is_file, is_url, path_of
from megatrain.utils.reading import print_note, suffix_of

_FORMATS = {
    **{".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".csv": "CSV", ".tsv": "TSV", ".txt": "text"},
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON"),
}
SHARD_SUFFIXES = tuple(_FORMATS)
_PAPERWORK = re.compile(r"(.*/)?((readme|licen[cs]e)(\.md|\.txt)?|requirements\.txt|dataset_infos?\.json)", re.I)


@dataclass(frozen=True)
class Split:
    files: list[Path]
    features: Any = None  # that the data set declares beside its files
    columns: Sequence[str] | None = None  # if it shows only some
    missing: str | None = None  # a pattern in the card that matches no file


@dataclass(frozen=True)
class DataSet:
    """A Hugging Face data set in a folder, as the files of each of its splits."""

    name: str
    splits: Mapping[str, Split]  # a lone one that is not named for a use serves any
    chosen: str | None  # the split that the name asks for
    left_out: Sequence[str] = ()  # the files of no split
    names: Mapping[Path, str] = field(default_factory=dict)  # inside the folder

    @classmethod
    def open(cls, name: str, is_table: bool = False) -> "DataSet | None":
        """Open FOLDER, FOLDER#CONFIGURATION, FOLDER#CONFIGURATION:SPLIT or FOLDER#:SPLIT.

        Return None for a file, and for a folder of documents: one with no card, whose files are not all JSON, Parquet
        or Arrow.
        """
        has_choice = "#" in name and (is_url(name) or not exists(path_of(name)))
        place, _, choice = name.rpartition("#") if has_choice else (name, "", "")
        wanted, _, split = choice.partition(":")
        if not (folder := path_of(place)).is_dir():
            return None
        if (saved := _saved_splits(folder)) is not None:
            configuration_in({}, wanted, place)  # which refuses any
            return cls(place, saved, split or None)
        card = read_card(folder)
        files = by_name(visible_files(folder), folder)
        data = [name for name in files if not _PAPERWORK.fullmatch(name)]
        if not (card or has_choice or is_table or name.startswith("hf://") or _are_records(data)):
            return None
        configuration = configuration_in(card, wanted, place)
        try:
            found, missing = _configured(configuration, list(files), data, place)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"datasets can't read {place} ({error}); name the files instead") from None
        taken = {name for own in found.values() for name in own}
        # The files of other configurations are not missed, so only the folders of this one's are looked through.
        homes = {posixpath.dirname(name) for name in taken}
        near = [name for name in data if not configuration.siblings or posixpath.dirname(name) in homes]
        left_out = [name for name in near if name not in taken]
        splits = {
            each: Split([files[name] for name in own], configuration.features, missing=missing.get(each))
            for each, own in found.items()
        }
        return cls(place, splits, split or None, left_out, {file: name for name, file in files.items()})

    def held_out_split(self) -> str | None:
        """Return the validation split that goes with the training split, unless the name has chosen one itself."""
        return None if self.chosen else split_for("validation", self.splits)

    def split(self, use: str) -> Split:
        """Return the split to take for `use`, which is training, validation or test."""
        only, *rest = self.splits or [""]
        serves_any = self.splits and not rest and not uses_of([only])
        name = self.chosen or (only if serves_any else split_for(use, self.splits))
        if name == "train" and "" in self.splits:  # as the library names the only one
            name = ""
        if name is None or name not in self.splits:
            known = ", ".join(filter(None, self.splits)) or "no named ones"
            others = f" (of no split: {few(self.left_out)})" if self.left_out else ""
            hint = f"; name a whole split, as in {self.name}#:SPLIT, or name the files" if any(self.splits) else ""
            raise InputError(f"{self.name} has no {name or use} split, but {known}{others}{hint}")
        if (split := self.splits[name]).missing:
            raise InputError(f"{self.name} has no {split.missing}, which its card names; copy it again")
        if not split.files:
            raise InputError(
                f"{self.name} has no Parquet, JSON, Arrow or text shards; megatrain runs no data set's script"
            )
        if self.left_out:
            print_note(f"{self.name}: files that belong to none of its splits are left out: {few(self.left_out)}")
        if use == "training" and self.names and not self.chosen:
            self._check_none_is_held_out(name)
        return split

    def _check_none_is_held_out(self, training: str) -> None:
        own = self.splits[training].files
        for name in filter(None, (split_for(use, self.splits) for use in ("validation", "test"))):
            held_out = set(self.splits[name].files)
            if both := [self.names[file] for file in own if file in held_out]:
                raise InputError(
                    f"{self.name} has {few(both)} in both its {training} and its {name} split; rename the files or "
                    f"mend the card, or train on them all the same with {self.name}#:{training}"
                )
        if others := [
            self.names[file] for name, each in self.splits.items() if name != training for file in each.files
        ]:
            print_note(f"{self.name} has a training split, so its other files are not trained on: {few(others)}")
        uses = uses_of({file.name for file in own})
        if doubtful := [self.names[file] for file in own if uses.get(file.name, "train") != "train"]:
            print_note(f"{self.name}: its training split has files that are named as held out: {few(doubtful)}")


def _are_records(names: list[str]) -> bool:
    return {_FORMATS.get(suffix_of(Path(name))) for name in names} in ({"JSON"}, {"Parquet"}, {"Arrow"})


def _configured(
    configuration: Configuration, names: list[str], data: list[str], place: str
) -> tuple[Splits, dict[str, str]]:
    """Return each split's files, and for some a pattern of the card's that matches none."""
    inner = _inside(configuration.data_dir, place)
    shards = [name for name in data if suffix_of(Path(name)) in SHARD_SUFFIXES]
    if configuration.patterns is None:
        own = matching("**", [name.removeprefix(inner) for name in shards if name.startswith(inner)])
        splits = splits_of(own) or splits_however_spelt(own) or {"": own}
        if configuration.siblings is None:
            splits = {split: _in_one_format(each) for split, each in splits.items()}
        return {split: [inner + name for name in each] for split, each in splits.items()}, {}
    splits = {split: [] for split in configuration.patterns}
    missing: dict[str, str] = {}
    for split, patterns in configuration.patterns.items():
        for pattern in patterns:
            whole = _inside(posixpath.join(inner, pattern), place).rstrip("/")
            is_named = whole in names  # whatever its suffix
            found = [whole] if is_named else matching(whole, shards)
            splits[split] += found
            if not found:
                missing.setdefault(split, pattern)
    return splits, missing


def _inside(path: str, place: str) -> str:
    """Return a path of the card's as the start of its files' names, and refuse one that leaves the folder."""
    if path.startswith("/") or ".." in path.split("/") or "://" in path or "::" in path:
        raise InputError(f"{place} names files outside its folder; name those files yourself")
    return f"{posixpath.normpath(path)}/".removeprefix("./")


def _in_one_format(names: list[str]) -> list[str]:
    """Keep the shards in the format that the library reads the split in, and so not a `stats.json` beside Parquet."""
    from datasets.load import infer_module_for_data_files_list

    readers = {name: infer_module_for_data_files_list([f"shard{suffix_of(Path(name))}"])[0] for name in names}
    usual, _ = infer_module_for_data_files_list([f"shard{suffix_of(Path(name))}" for name in names])
    return [name for name in names if readers[name] in (usual, None)]


def _saved_splits(folder: Path) -> dict[str, Split] | None:
    """Read the lists that `save_to_disk` writes. `load_from_disk` would first copy a whole bucket."""
    try:
        if is_file(folder / "dataset_dict.json"):
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {name: _saved_split(folder / _inside(name, str(folder)).rstrip("/")) for name in names}
        is_saved = is_file(folder / "state.json") and is_file(folder / "dataset_info.json")
        return {"": _saved_split(folder)} if is_saved else None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is no whole folder of save_to_disk ({error!r}); save or copy it again") from None


def _saved_split(folder: Path) -> Split:
    from datasets import DatasetInfo

    state = json.loads((folder / "state.json").read_bytes())
    files = [folder / _inside(each["filename"], str(folder)).rstrip("/") for each in state["_data_files"]]
    features = DatasetInfo.from_dict(json.loads((folder / "dataset_info.json").read_bytes())).features
    return Split(files, features, None if state.get("_output_all_columns") else state.get("_format_columns"))
