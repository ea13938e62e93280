"""Lists the data files in a folder, and leaves out those that are named as held-out splits."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from megatrain.data.hub_layout import SHARD_SUFFIXES, HubDataset, splits_by_name
from megatrain.data.splits import WORD, split_named, split_of, splits_in
from megatrain.errors import InputError
from megatrain.storage.paths import is_file, is_pattern, is_remote, matching_files, path_of, remote_files
from megatrain.utils.reading import print_note, suffix_of

# Any other file of a corpus is read, and refused if it turns out not to be text.
_NEVER_TEXT = (
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".svg", ".ico"),
    *(".wav", ".flac", ".mp3", ".ogg", ".mp4", ".bin", ".idx", ".model", ".pyc", "thumbs.db", "desktop.ini"),
    *(".characters.json", ".tokenizer.json"),
)


def find_files(names: Iterable[str | Path], use: str = "training", are_tables: bool = False) -> list[Path]:
    """Return the files named, in order. A folder, a glob or a data set stands for its files.

    Of a data set with splits, it takes the one for this `use`: training, validation or test.
    """
    files = []
    for name in map(str, names):
        if is_pattern(name):
            files += _matched_by(name, use)
        elif "#" not in name and is_file(path_of(name)):
            files.append(path_of(name))
        elif dataset := HubDataset.open(name):
            files += dataset.files(use)
        else:
            files += _files_at(path_of(name), use, are_tables)
    return files


def _matched_by(pattern: str, use: str) -> list[Path]:
    """Shards that are named as held out stay apart from training, as in a folder. Source code has no splits."""
    if not (files := matching_files(pattern)):
        raise InputError(f"no file matches {pattern}; check the pattern, in which ** stands for any folders")
    if use != "training" or not all(suffix_of(file) in SHARD_SUFFIXES for file in files):
        return files
    return without_held_out(files, path_of("".join(re.split(r"[*?[]", pattern)[0].rpartition("/")[:2])))


def _files_at(path: Path, use: str, are_tables: bool) -> list[Path]:
    if path.is_dir():
        if use == "training" and not are_tables:
            return _corpus_in(path)
        dataset = HubDataset(str(path), path, splits_by_name(path), None)
        return dataset.files(use) if are_tables or dataset.split_for(use) else _corpus_in(path)
    if is_file(path):
        return [path]
    if path.exists():
        raise InputError(f"{path} is a pipe or a device, which can't be read twice; write it to a file")
    raise InputError(f"{path} does not exist; {way_to_find(str(path))}")


def way_to_find(name: str) -> str:
    """Return the advice for a path that does not exist."""
    is_like_a_hubs = re.fullmatch(r"\w[\w.-]*/[\w-]+(#.*)?", name) and not os.path.exists(name.partition("/")[0])
    return (
        f"check the path, or for a data set on the hub write hf://datasets/{name}"
        if is_like_a_hubs
        else "check the path"
    )


def visible_files(folder: Path) -> list[Path]:
    """Return the files at any depth, in order. A linked folder is followed, once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; check the folder")

    if is_remote(folder):
        return remote_files(folder)
    files: list[Path] = []
    entered = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        is_link_inwards = os.path.islink(parent) and Path(parent) != folder and real.is_relative_to(folder.resolve())
        if real in entered or is_link_inwards:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def without_held_out(files: list[Path], folder: Path) -> list[Path]:
    """Leave out the validation and test files, if some files are named as the training split."""
    named = {file: splits_in(_inside(file, folder)) for file in files}
    before_training = {start for splits in named.values() for start, split in splits if split == "training"}
    if not before_training:
        return files
    whole_names = {file: split_of(_inside(file, folder)) for file in files}
    is_set_apart = "training" in whole_names.values()  # so that `wiki_test.txt` beside `train.txt` is no part of it
    held_out = {
        file: None
        for file, splits in named.items()
        if any(split != "training" and start in before_training for start, split in splits)
        or whole_names[file] not in (None, "training")
        or (is_set_apart and splits and all(split != "training" for _, split in splits))
    }
    if held_out:
        print_note(f"{folder} has a training split, so its held-out files are left out: {_few([*held_out], folder)}")
    return [file for file in files if file not in held_out]


def _corpus_in(folder: Path) -> list[Path]:
    files = [file for file in visible_files(folder) if not file.name.lower().endswith(_NEVER_TEXT)]
    if not files:
        raise InputError(f"{folder} holds no text, JSON or Parquet file; check the path")
    files = without_held_out(files if is_remote(folder) else find_files(files), folder)
    if tables := [file for file in files if suffix_of(file) in (".csv", ".tsv")]:
        raise InputError(
            f"{folder} holds tables ({_few(tables, folder)}), which may or may not be part of the corpus; move them "
            "away, or name the files themselves"
        )
    splits = {file: split_of(_inside(file, folder)) for file in files}
    held_out = [file for file in files if splits[file] not in (None, "training")]
    if len(set(splits.values())) == 1:
        held_out = _named_after_another(files)
    if held_out:
        raise InputError(
            f"{folder} holds files that are named as held out ({_few(held_out, folder)}), and none that is named as "
            "the training split; move them away, or name the files themselves"
        )
    return files


def _named_after_another(files: list[Path]) -> list[Path]:
    """Return the files such as `corpus_test.txt` beside `corpus.txt`."""
    words = {file: re.findall(WORD, file.name.lower()) for file in files}
    names = {(file.parent, *own) for file, own in words.items()}
    kept = {file: [word for word in own if split_named(word) in (None, "training")] for file, own in words.items()}
    return [file for file in files if kept[file] != words[file] and (file.parent, *kept[file]) in names]


def _inside(file: Path, folder: Path) -> Path:
    return Path(str(file.relative_to(folder)))


def _few(files: list[Path], folder: Path) -> str:
    names = ", ".join(str(_inside(file, folder)) for file in files[:4])
    return names if len(files) <= 4 else f"{names} and {len(files) - 4:,} more"
