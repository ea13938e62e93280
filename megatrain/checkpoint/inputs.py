"""Refuses a run whose folder would change the run's own inputs."""

from collections.abc import Iterator
from pathlib import Path

from megatrain.checkpoint.finding import followed
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.options import Choices, flag_of
from megatrain.config.values import named_files
from megatrain.errors import InputError

_DATA = ["data_path", "train_data", "valid_data", "test_data"]
_OTHERS = ["load_pretrained", "tokenizer", "vocab_file", "merge_file", "config", "deepspeed_config"]


def check_inputs(choices: Choices, save: str) -> None:
    run = RunFolder(save)
    own = run.path.resolve()
    for setting, name in _inputs(choices):
        path = followed(name).resolve()
        if not path.exists():
            continue
        if run.writes(path) or (setting == "load_pretrained" and path == own):
            raise InputError(
                f"{flag_of(setting)} {name} would be changed or removed by a run in --save {save}; choose another "
                "--save, or copy it out of that folder"
            )
        if setting in _DATA and _reads(path, own):
            raise InputError(
                f"--save {save} lies in {flag_of(setting)} {name}, so the run's own files would be read as data; "
                "choose a --save outside that folder"
            )


def _inputs(choices: Choices) -> Iterator[tuple[str, str]]:
    for setting in [*_DATA, *_OTHERS]:
        value = choices[setting].value if setting in choices else ()
        names = [value] if isinstance(value, str) else list(value or ())
        if setting == "valid_data":
            names = list(named_files(names, "--valid-data").values())
        yield from ((setting, name) for name in names)


def _reads(data: Path, run: Path) -> bool:
    """Return whether reading `data` would read `run`. A folder is read at any depth, except for hidden folders."""
    return run.is_relative_to(data) and not any(part.startswith(".") for part in run.relative_to(data).parts)
