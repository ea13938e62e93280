"""Opens a Hugging Face model: as the built-in model if a family maps it exactly, and otherwise unconverted.

No code of its repository runs.
"""

from dataclasses import replace
from typing import Any

from megatrain.checkpoint.fingerprints import fingerprint_of
from megatrain.checkpoint.stored_model import USUAL_READING, Reading, StoredModel
from megatrain.convert.adapters.reading import Adapted, AdapterFolder
from megatrain.convert.adapters.writing import ADAPTER_CONFIG, OWN_BASE, is_adapter
from megatrain.convert.families.own.family import Own
from megatrain.convert.families.registry import family_of, filled_in, language_part, obstacle_to_import
from megatrain.convert.fetching import fetch
from megatrain.convert.imported import ConvertedModel, EncoderModel, ModelFiles, UnconvertedModel
from megatrain.convert.published import read_published
from megatrain.convert.weight_files import (
    digests_of,
    entry_names,
    find_entry,
    from_safetensors,
    from_zero,
    refuse_quantised,
    shard_names,
)
from megatrain.convert.zero_checkpoints import ZeroCheckpoint
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.foreign import OWN_CLASSIFIER, architecture_of, labels_in
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import path_of


def open_hugging_face(
    name: str, flag: str, zero: ZeroCheckpoint | None = None, reading: Reading = USUAL_READING
) -> StoredModel:
    """Open a Hugging Face model in a folder or on the hub.

    `zero` is a DeepSpeed checkpoint in the folder, as the Trainer leaves one, and is read if there are no safetensors.
    """
    opening = _open_adapter if is_adapter(path_of(name)) else _open_source
    source, config, zero = opening(name, flag, zero, reading)
    text = language_part(config)
    family = family_of(text)
    obstacle = obstacle_to_import(text)
    if obstacle and isinstance(family, Own):
        raise InputError(f"{flag} {name} is an export of {obstacle}, which this megatrain does not read; upgrade it")
    if family and not reading.as_is and not (obstacle and reading.is_strict):
        usual = replace(source, tensors=family.usual_tensors(source.tensors, text))
        return ConvertedModel(usual, family, family.read_config(text))
    if architecture_of(config) == "encoder" and not zero:
        return EncoderModel(source, config)
    return UnconvertedModel(source, config, zero, obstacle)


_Opened = tuple[
    ModelFiles, dict[str, Any], ZeroCheckpoint | None
]  # with the config, and the checkpoint if that is read


def _open_adapter(name: str, flag: str, zero: ZeroCheckpoint | None, reading: Reading) -> _Opened:
    """Open a `peft` folder's base, with the adapter merged in. A relative path may start from beside the folder."""
    adapter = AdapterFolder(local_copy(path_of(name)), f"{flag} {name}")
    place, inside, beside = adapter.base, path_of(name) / OWN_BASE, path_of(name).parent / adapter.base
    is_as_exported = adapter.notes.get("base") == place
    if is_as_exported and (inside / "config.json").is_file():
        place = str(inside)
    elif not path_of(place).exists() and beside.is_dir():
        place = str(beside)
    reading = replace(reading, revision=adapter.config.get("revision"))
    base, config, _ = _open_source(place, f"the base of {name},", None, reading)
    if is_as_exported and base.fingerprint(Ranks()) != adapter.notes["fingerprint"]:
        raise InputError(
            f"{flag} {name} is an adapter for other weights than {place} now holds; put those back, or export its run "
            "again"
        )
    has_head = reading.is_strict or architecture_of(config) == "encoder"  # a stored run read a decoder without it
    adapted = Adapted(adapter, base.folder, config, adapter.labels(config) if has_head else None)

    def fingerprint(ranks: Ranks) -> str:
        fields = {key: value for key, value in adapter.config.items() if key != "base_model_name_or_path"}
        return fingerprint_of(base.fingerprint(ranks), digests_of(adapter.tensors, ranks), fields)

    source = ModelFiles(name, base.folder, None, adapted.tensors, reading.is_strict, fingerprint, adapted.labels)
    return replace(source, adapter=adapted, base=base), filled_in(adapted.config), None


def _open_source(name: str, flag: str, zero: ZeroCheckpoint | None, reading: Reading) -> _Opened:
    is_strict = reading.is_strict
    folder, config, revision = fetch(name, flag, reading.revision)
    if entry := find_entry(folder, config):
        zero = None
        shards = (
            shard_names(folder, entry) if is_strict else sorted(path.name for path in folder.glob("model*.safetensors"))
        )
        tensors = from_safetensors((folder / shard for shard in shards), is_strict)
        refuse_quantised(f"{flag} {name}", [folder / shard for shard in shards])
    elif zero:
        tensors = from_zero(zero)
    else:
        raise InputError(f"{flag} {name} has no {entry_names(config)[0]}; save it again with save_pretrained")
    if is_strict and (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{flag} {name} holds a PEFT adapter beside its weights; merge it with merge_and_unload, or remove "
            f"{ADAPTER_CONFIG} to take the weights without it"
        )
    if is_strict and config.get("is_causal") is False and architecture_of(config) == "decoder":
        raise InputError(f"{flag} {name} attends in both directions (is_causal is false); give a causal language model")

    digests: dict[str, Any] = {}  # taken once, since an adapter asks for its base's fingerprint several times

    def fingerprint(ranks: Ranks) -> str:
        if not digests:
            digests.update(digests_of(tensors, ranks))
        return fingerprint_of(digests, read_published(folder)["config.json"])

    is_classifier = architecture_of(config) == "encoder" or config.get(OWN_CLASSIFIER)
    labels = labels_in(config) if is_classifier else None
    source = ModelFiles(name, folder, revision, tensors, is_strict, fingerprint, labels)
    config.pop("transformers_weights", None)
    return source, config, zero
