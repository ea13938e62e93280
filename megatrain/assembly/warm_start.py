"""Decides which tensors a new run takes from pretrained weights, and reports it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.settings import CheckpointSettings
from megatrain.contracts import WEIGHTS, TensorSource
from megatrain.errors import InputError

_OUTPUT_LAYERS = ["head", "score", "lm_head", "embed_out", "classifier"]


@dataclass(frozen=True)
class WarmStart:
    """A source that reads the `loaded` tensors from the pretrained weights, and the rest from the initial ones."""

    pretrained: TensorSource
    initial: TensorSource
    loaded: set[str]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return (self.pretrained if name.removeprefix(WEIGHTS) in self.loaded else self.initial).read(name, start, stop)


def choose_tensors(
    pretrained: StoredModel,
    wanted: Shapes,
    labels: list[str] | None,
    settings: CheckpointSettings,
    say: Callable[[str], None],
) -> set[str]:
    """The names to load. A mismatch that the user did not ask to ignore is an error."""
    stored = pretrained.shapes()
    names = list({**wanted, **stored})
    ignored: set[str] = set()
    if labels != pretrained.labels:  # another kind of output, or other classes, so the task brings its own last layer
        ignored = {name for name in names if name.partition(".")[0] in _OUTPUT_LAYERS}
    ignored |= matching(settings.ignore_layers, names, "--ignore-layers")

    mismatched = [name for name in names if name not in ignored and stored.get(name) != wanted.get(name)]
    if mismatched and not settings.ignore_mismatched_layers:
        way_out = "start such tensors afresh with --ignore-mismatched-layers or --ignore-layers"
        raise pretrained.misfit(mismatched[0], wanted, f"leave out the model's flags, or {way_out}")
    loaded = set(names) - ignored - set(mismatched)
    if not loaded:
        raise InputError(f"no tensor of {settings.load_pretrained} fits this model; check --load-pretrained")
    new, left_out = ([name for name in side if name not in loaded] for side in (wanted, stored))
    say(f"pretrained tensors: {len(loaded)} loaded; new: {_few(new)}; left out: {_few(left_out)}")
    return loaded


def matching(patterns: Sequence[str], names: list[str], flag: str, kind: str = "tensor") -> set[str]:
    """A pattern matches a whole name, or its leading parts."""
    found: set[str] = set()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise InputError(f"{flag} {pattern} matches no {kind}; they have names such as {_few(names)}")
        found |= own
    return found


def _few(names: list[str]) -> str:
    return (", ".join(names[:6]) or "none") + (f" and {len(names) - 6} more" if len(names) > 6 else "")
