"""Opens the weights that a name refers to, whoever wrote them, and builds a whole model from them."""

import re
from collections.abc import Container
from pathlib import Path

import torch
from torch import Tensor, nn

from megatrain.checkpoint.copies import Copy
from megatrain.checkpoint.finding import find_weights, followed
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import BASE
from megatrain.checkpoint.stored_model import USUAL_READING, Reading, StoredModel
from megatrain.contracts import AVERAGES, WEIGHTS, tensors_of
from megatrain.convert.adapters.writing import is_adapter
from megatrain.convert.bases import Base, OverBase
from megatrain.convert.importing import open_hugging_face
from megatrain.convert.overlays import Averaged, Merged
from megatrain.convert.sources import Source, Wanted, find_source
from megatrain.convert.weight_files import has_safetensors
from megatrain.convert.zero_checkpoints import ZeroCheckpoint, find_tag
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import is_remote, path_of


def open_weights(
    name: str, flag: str, ranks: Ranks, ema: bool = True, reading: Reading = USUAL_READING
) -> tuple[StoredModel, dict[Path, str]]:
    """Open a run, a checkpoint, a Hugging Face model or a DeepSpeed checkpoint.

    Return it, and the damaged checkpoints that were passed over.
    """
    path = path_of(name)
    is_hugging_face, tag = ranks.share((names_hugging_face(name), find_tag(path)))
    if not (is_hugging_face or tag):
        found = find_weights(name, flag, ranks)
        if found.checkpoint.is_copy:
            return Copy(found.checkpoint), found.damaged
        whole = with_base(found.checkpoint, ranks)
        if ema and any(name.startswith(AVERAGES) for name in found.checkpoint.manifest.tensors):
            whole = Averaged(whole, found.checkpoint)
        return Merged(whole) if whole.settings.get("lora_rank") else whole, found.damaged
    with ranks.together():
        zero = ZeroCheckpoint(local_copy(tag)) if tag and not has_safetensors(path) else None
        if zero and tag and is_remote(tag):
            zero.location = str(tag)
        model = open_hugging_face(name, flag, zero, reading) if is_hugging_face or zero is None else zero
    return model, {}


def with_base(checkpoint: Checkpoint, ranks: Ranks, hint: str | None = None) -> StoredModel:
    """Return all of a checkpoint's tensors as they train: its base's too, and LoRA's unmerged."""
    if not (record := checkpoint.manifest.run.get("base")):
        return checkpoint
    wanted = Wanted("its frozen weights", BASE, record, record["tensors"], checkpoint.is_unconverted)
    base = Base(open_source(checkpoint, wanted, ranks, hint), set(record["tensors"]))
    return OverBase(checkpoint, base, _ties_to(base, checkpoint))


def _ties_to(base: Base, checkpoint: Checkpoint) -> dict[str, str]:
    """Return the other names of frozen tensors, in a model that has another output layer than its base."""
    if checkpoint.labels == base.model.labels or not checkpoint.model_source.is_buildable:
        return {}
    settings = checkpoint.model_settings.without_named_layers()
    with torch.device("meta"):
        tensors = tensors_of(checkpoint.model_source.build(settings, checkpoint.labels))
    frozen = {tensors[name]: name for name in base.tensors if name in tensors}
    return {name: frozen[each] for name, each in tensors.items() if each in frozen and name not in base.tensors}


def open_source(checkpoint: Checkpoint, wanted: Wanted, ranks: Ranks, hint: str | None = None) -> Source:
    """Open weights that a checkpoint's run depends on. `hint` is where the user says that they are."""

    def open_model(place: str, reading: Reading) -> StoredModel:
        return open_weights(place, "the folder", ranks, reading=reading)[0]

    return find_source(checkpoint, wanted, open_model, ranks, hint)


def is_on_the_hub(name: str) -> bool:
    """Return whether a name is one for the hub. A mistyped runs/NAME is not."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not followed(Path(name).parts[0]).exists()


def names_hugging_face(name: str) -> bool:
    path = path_of(name)
    if is_adapter(path):
        return True
    if path.is_dir():
        content = (path / "config.json").read_bytes() if (path / "config.json").is_file() else b""
        return b'"model_type"' in content and b'"built_in_model"' not in content
    return is_on_the_hub(name)


@torch.no_grad()
def model_of(stored: StoredModel, into: nn.Module | None = None, without: Container[Tensor] = frozenset()) -> nn.Module:
    """Return a model with the stored weights: a new one, or `into`. Its tensors in `without` are left as they are."""
    model = blank_model(stored).eval() if into is None else into
    tensors = tensors_of(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    stored.check_fits(shapes, "pass the model that was trained")
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        first = first_names.setdefault(tensor, name)
        if first == name and tensor not in without:  # as in training, a tied tensor has the values of its first name
            tensor.copy_(stored.read(WEIGHTS + name, 0, tensor.numel()).view(tensor.shape))
        elif first != name and into is not None and stored.differ(first, name, tensor.dtype):
            raise InputError(f"{stored.name} has different values for {first} and {name}; untie them in the model")
    stored.close()
    return model


def blank_model(stored: StoredModel) -> nn.Module:
    """Return the model that the weights are for, without them."""
    if not stored.model_source.is_buildable:
        raise InputError(
            f"{stored.name} holds a model of your own; build it, and call megatrain.load_model(path, into=model)"
        )
    return stored.model_source.build(stored.model_settings, stored.labels)
