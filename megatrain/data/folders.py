"""Finds the files that a name stands for: a file, a glob, a data set or a folder of documents."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from megatrain.data.data_sets import SHARD_SUFFIXES, DataSet, Split
from megatrain.data.listing import by_name, few, in_order, visible_files
from megatrain.data.splits import respelt, split_for, uses_of
from megatrain.errors import InputError
from megatrain.storage.paths import is_file, is_pattern, is_remote, matching_files, path_of
from megatrain.utils.reading import print_note, suffix_of

# Any other file of a corpus is read, and refused if it turns out not to be text.
_NEVER_TEXT = (
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".svg", ".ico"),
    *(".wav", ".flac", ".mp3", ".ogg", ".mp4", ".bin", ".idx", ".model", ".pyc", "thumbs.db", "desktop.ini"),
    *(".characters.json", ".tokenizer.json"),
)


def find_files(names: Iterable[str | Path], use: str = "training") -> list[Path]:
    """Return the files named, in order. A folder, a glob or a data set stands for its files.

    Of a data set with splits, it takes the one for this `use`: training, validation or test.
    """
    return [file for name in names for file in find_split(str(name), use).files]


def find_split(name: str, use: str, is_table: bool = False) -> Split:
    if is_pattern(name):
        return Split(_matched_by(name, use))
    if "#" not in name and is_file(path_of(name)):
        return Split([path_of(name)])
    if data_set := DataSet.open(name, is_table):
        return data_set.split(use)
    path = path_of(name)
    return Split(_documents_in(path, use) if path.is_dir() else [_checked(path)])


def way_to_find(name: str) -> str:
    """Return the advice for a path that does not exist."""
    is_like_a_hubs = re.fullmatch(r"\w[\w.-]*/[\w-]+(#.*)?", name) and not os.path.exists(name.partition("/")[0])
    return (
        f"check the path, or for a data set on the hub write hf://datasets/{name}"
        if is_like_a_hubs
        else "check the path"
    )


def without_held_out(files: list[Path], folder: Path) -> list[Path]:
    """Leave out the validation and test files, if some files are named as the training split."""
    named = by_name(files, folder)
    return _for_training(named, uses_of(named) if len(files) > 1 else {}, folder)


def _for_training(files: dict[str, Path], uses: dict[str, str], folder: Path) -> list[Path]:
    held_out = [name for name in files if uses.get(name, "train") != "train"]
    if held_out and "train" in uses.values():
        print_note(f"{folder} has a training split, so its held-out files are left out: {few(held_out)}")
        return [file for name, file in files.items() if uses.get(name, "train") == "train"]
    if held_out:
        print_note(f"{folder} has no training split, so files that are named as held out are read: {few(held_out)}")
    return list(files.values())


def _matched_by(pattern: str, use: str) -> list[Path]:
    """Return a glob's files. As in a folder, held-out shards stay out of training; source code has no splits."""
    if not (files := in_order(matching_files(pattern))):
        raise InputError(f"no file matches {pattern}; check the pattern, in which ** stands for any folders")
    if use != "training" or len(files) == 1:
        return files
    folder = path_of("".join(re.split(r"[*?[]", pattern)[0].rpartition("/")[:2]))
    named = by_name(files, folder)
    uses = uses_of(named)
    shards = {name: own for name, own in uses.items() if suffix_of(named[name]) in (*SHARD_SUFFIXES, ".raw")}
    if "train" in uses.values() and (others := [name for name in uses if uses[name] != "train" and name not in shards]):
        print_note(f"{pattern} also matches files that are named as held out, which are read: {few(others)}")
    return _for_training(named, shards, folder)


def _checked(path: Path) -> Path:
    if is_file(path):
        return path
    if path.exists():
        raise InputError(f"{path} is a pipe or a device, which can't be read twice; write it to a file")
    raise InputError(f"{path} does not exist; {way_to_find(str(path))}")


def _documents_in(folder: Path, use: str) -> list[Path]:
    """Return the files of a folder that is no data set. Those of no split are trained on: each may be one book."""
    found = [file for file in visible_files(folder) if not file.name.lower().endswith(_NEVER_TEXT)]
    if not found:
        raise InputError(f"{folder} holds no text, JSON or Parquet file; check the path")
    files = by_name(found if is_remote(folder) else map(_checked, found), folder)
    uses = uses_of(files)
    if use != "training" and (split := split_for(use, uses.values())):
        return [file for name, file in files.items() if uses.get(name) == split]
    if use != "training" and "train" in uses.values():
        raise InputError(f"{folder} has a training split and no {use} split; name the files themselves")
    if "train" not in uses.values() and len({uses.get(name) for name in files}) > 1:
        _refuse_held_out(list(files), uses, folder)
    kept = _for_training(files, uses, folder) if use == "training" else found
    if tables := [name for name, file in by_name(kept, folder).items() if suffix_of(file) in (".csv", ".tsv")]:
        raise InputError(
            f"{folder} holds tables ({few(tables)}), which may or may not be part of the corpus; move them away, or "
            "name the files themselves"
        )
    return kept


def _refuse_held_out(names: list[str], uses: dict[str, str], folder: Path) -> None:
    """Refuse `test.txt`, and `corpus_test.txt` beside `corpus.txt`. `the-turing-test.txt` may be a book."""

    def is_held_out(word: str) -> bool:
        return bool(split_for("validation", [word]) or split_for("test", [word]))

    words = {name: re.findall("[a-z]+", respelt(name)) for name in names}
    others = {tuple(words[name]) for name in names if name not in uses}
    held_out = [
        name
        for name in uses
        if any(is_held_out(re.sub(r"[-_]?\d.*", "", part)) for part in re.split("[./]", name))
        or tuple(word for word in words[name] if not is_held_out(word)) in others
    ]
    if held_out:
        raise InputError(
            f"{folder} holds files that are named as held out ({few(held_out)}), and none that is named as the "
            "training split; move them away, or name the files themselves"
        )
