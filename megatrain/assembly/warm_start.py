"""Decides which tensors a new run takes from pretrained weights, and reports it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor

from megatrain.config.settings import CheckpointSettings
from megatrain.contracts import WEIGHTS, TensorSource
from megatrain.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]

# The output layers of the built-in models. A task with another kind of output brings its own.
_HEADS = {"head.weight", "score.weight"}


@dataclass(frozen=True)
class WarmStart:
    """A source that reads the `loaded` tensors from the pretrained weights, and the rest from the initial ones."""

    pretrained: TensorSource
    initial: TensorSource
    loaded: set[str]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return (self.pretrained if name.removeprefix(WEIGHTS) in self.loaded else self.initial).read(name, start, stop)


def choose_tensors(
    stored: Shapes, wanted: Shapes, settings: CheckpointSettings, same_labels: bool, say: Callable[[str], None]
) -> set[str]:
    """The names to load. A mismatch that the user did not ask to ignore is an error."""
    names = list({**wanted, **stored})
    ignored = {name for name in names if name in _HEADS and (name not in stored or name not in wanted)}
    if not same_labels:
        ignored |= {name for name in names if name in _HEADS and name.startswith("score.")}
    for pattern in settings.ignore_layers:
        matched = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matched:
            raise InputError(f"--ignore-layers {pattern} matches no tensor; they have names such as {_few(names)}")
        ignored |= matched

    mismatched = [name for name in names if name not in ignored and stored.get(name) != wanted.get(name)]
    if mismatched and not settings.ignore_mismatched_layers:
        name = mismatched[0]
        there, here = (f"has shape {list(side[name])}" if name in side else "is absent" for side in (stored, wanted))
        raise InputError(
            f"{settings.load_pretrained} holds another model: {name} {there} there, but {here} here; leave out the "
            "model's flags, or start such tensors afresh with --ignore-mismatched-layers or --ignore-layers"
        )
    loaded = set(names) - ignored - set(mismatched)
    if not loaded:
        raise InputError(f"no tensor of {settings.load_pretrained} fits this model; check --load-pretrained")
    new, left_out = ([name for name in side if name not in loaded] for side in (wanted, stored))
    say(f"pretrained tensors: {len(loaded)} loaded; new: {_few(new)}; left out: {_few(left_out)}")
    return loaded


def _few(names: list[str]) -> str:
    return (", ".join(names[:6]) or "none") + (f" and {len(names) - 6} more" if len(names) > 6 else "")
