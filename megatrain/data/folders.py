"""Lists the data files in a folder, and leaves out those that are named as held-out splits."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from megatrain.errors import InputError
from megatrain.utils.reading import print_note, suffix_of

# Any other file of a corpus is read, and refused if it turns out not to be text.
_NEVER_TEXT = (
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".svg", ".ico"),
    *(".wav", ".flac", ".mp3", ".ogg", ".mp4", ".bin", ".idx", ".model", ".pyc", "thumbs.db", "desktop.ini"),
    *(".characters.json", ".tokenizer.json"),
)
_WORD = "t10k|[a-z]+"
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "training"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "devtest", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k", "heldout", "holdout"], "test"),
}


def find_files(paths: Iterable[str | Path]) -> list[Path]:
    """Return the files named, with each folder replaced by the text files below it, in order of name."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if path.is_dir():
            files += _corpus_in(path)
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise InputError(f"{path} is a pipe or a device, which can't be read twice; write it to a file")
        else:
            raise InputError(f"{path} does not exist; check the path")
    return files


def visible_files(folder: Path) -> list[Path]:
    """Return the files at any depth, in order. A linked folder is followed, once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; check the folder")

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
    named = {file: _splits_in(file.relative_to(folder)) for file in files}
    before_training = {start for splits in named.values() for start, split in splits if split == "training"}
    if not before_training:
        return files
    whole_names = {file: _split_of(file.relative_to(folder)) for file in files}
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
    files = without_held_out(find_files(files), folder)
    if tables := [file for file in files if suffix_of(file) in (".csv", ".tsv")]:
        raise InputError(
            f"{folder} holds tables ({_few(tables, folder)}), which may or may not be part of the corpus; move them "
            "away, or name the files themselves"
        )
    splits = {file: _split_of(file.relative_to(folder)) for file in files}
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
    words = {file: re.findall(_WORD, file.name.lower()) for file in files}
    names = {(file.parent, *own) for file, own in words.items()}
    kept = {file: [word for word in own if _split_named(word) in (None, "training")] for file, own in words.items()}
    return [file for file in files if kept[file] != words[file] and (file.parent, *kept[file]) in names]


def _split_named(word: str) -> str | None:
    return _SPLIT_OF_WORD.get(re.sub(r"[-_ ]?(set|data|split)$", "", word))


def _split_of(file: Path) -> str | None:
    """Return the split that a whole part of a path names, as in `test/a.txt`, `wiki.test.raw` or `test-001.json`."""
    names = [re.sub(r"[-_]?\d.*", "", name) for name in re.split("[./]", file.as_posix().lower())]
    return next(filter(None, map(_split_named, reversed(names))), None)


def _splits_in(file: Path) -> list[tuple[str, str]]:
    """Return each split that a word of a path names, after the text before it.

    That text tells `c4-test.json` beside `c4-train.json` from `turing-test.txt` beside `dog-training.txt`.
    """
    path = file.as_posix().lower()
    return [(path[: word.start()], split) for word in re.finditer(_WORD, path) if (split := _split_named(word[0]))]


def _few(files: list[Path], folder: Path) -> str:
    names = ", ".join(str(file.relative_to(folder)) for file in files[:4])
    return names if len(files) <= 4 else f"{names} and {len(files) - 4:,} more"
