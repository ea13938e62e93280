"""Opens the weights that a name means, whoever wrote them."""

import re
from pathlib import Path

from megatrain.checkpoint.finding import find_weights, followed
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.contracts import AVERAGES
from megatrain.convert.bases import over_base
from megatrain.convert.deltas import Averaged, Merged
from megatrain.convert.importing import open_hugging_face
from megatrain.convert.weight_files import has_safetensors
from megatrain.convert.zero_checkpoints import ZeroCheckpoint, find_tag
from megatrain.distributed.ranks import Ranks


def open_weights(
    name: str, flag: str, ranks: Ranks, ema: bool = True, revision: str | None = None, is_strict: bool = True
) -> tuple[StoredModel, dict[Path, str]]:
    """A run, a checkpoint, a Hugging Face model or one of DeepSpeed; and the damaged ones that were passed over.

    `revision` and `is_strict` are those of `open_hugging_face`.
    """
    path = Path(name).expanduser()
    is_hugging_faces, tag = ranks.share((_is_hugging_faces(name), find_tag(path)))
    if not (is_hugging_faces or tag):
        found = find_weights(name, flag, ranks)
        whole = with_base(found.checkpoint, ranks)
        if ema and any(name.startswith(AVERAGES) for name in found.checkpoint.manifest.tensors):
            whole = Averaged(whole, found.checkpoint)
        return Merged(whole) if whole.settings.get("lora_rank") else whole, found.damaged
    with ranks.together():
        zero = ZeroCheckpoint(tag) if tag and not has_safetensors(path) else None
        model = open_hugging_face(name, flag, zero, revision, is_strict) if is_hugging_faces or zero is None else zero
    return model, {}


def with_base(checkpoint: Checkpoint, ranks: Ranks, hint: str | None = None) -> StoredModel:
    """All of a checkpoint's tensors as they train, LoRA's among them."""

    def open_base(place: str, revision: str | None, is_strict: bool) -> StoredModel:
        return open_weights(place, "its base", ranks, revision=revision, is_strict=is_strict)[0]

    return over_base(checkpoint, open_base, hint)


def is_on_the_hub(name: str) -> bool:
    """A mistyped runs/NAME is not sent to the hub."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not followed(Path(name).parts[0]).exists()


def _is_hugging_faces(name: str) -> bool:
    path = Path(name).expanduser()
    if path.is_dir():
        content = (path / "config.json").read_bytes() if (path / "config.json").is_file() else b""
        return b'"model_type"' in content and b'"built_in_model"' not in content
    return is_on_the_hub(name)
