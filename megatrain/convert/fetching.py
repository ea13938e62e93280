"""Finds a Hugging Face model's folder and reads its configs. From the hub it downloads only what can be used."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.convert.adapters.writing import ADAPTER_CONFIG
from megatrain.convert.families.own.family import Own
from megatrain.convert.families.registry import filled_in
from megatrain.convert.published import PUBLISHED_FILES
from megatrain.convert.weight_files import entry_names, find_entry, refuse_quantised, shard_names
from megatrain.errors import InputError, import_hf
from megatrain.models.foreign import architecture_of
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import path_of

GENERATION = "generation_config.json"


def fetch(
    name: str, flag: str, revision: str | None, with_weights: bool = True
) -> tuple[Path, dict[str, Any], str | None]:
    """Return the folder of the weights, the config and the hub's commit."""
    wanted = (".json", ".safetensors") if with_weights else (".json",)
    folder = local_copy(path_of(name), lambda file: file.suffix in wanted)
    commit = None
    try:
        if not folder.is_dir():
            folder = Path(import_hf("huggingface_hub").hf_hub_download(name, "config.json", revision=revision)).parent
            commit = folder.name
        config, is_for_text = _read_config(folder)
        if is_for_text and not config.get("quantization_config") and commit and with_weights:
            _download_weights(name, folder, config)
    except Exception as error:  # the hub's client and transformers raise many kinds
        raise InputError(
            f"{flag} {name} is not a run, and did not load from Hugging Face ({first_line(error)}); "
            "check the path or name"
        ) from None
    if not is_for_text:
        raise InputError(f"{flag} {name} is a {config['model_type']} model; give a language model or a text encoder")
    if config.get("quantization_config"):
        refuse_quantised(f"{flag} {name}", sorted(folder.glob("*.safetensors")), is_declared=True)
    return folder, config, commit


def generation_settings(folder: Path) -> dict[str, Any]:
    """Return how the model's makers have it generate, such as its temperature and stop tokens."""
    path = folder / GENERATION
    try:
        settings = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is damaged; copy it again, or remove it") from None
    bookkeeping = ("_from_model_config", "transformers_version")
    return {name: value for name, value in settings.items() if name not in bookkeeping}


def _read_config(folder: Path) -> tuple[dict[str, Any], bool]:
    """Return the config with its defaults, and whether it is a decoder's, an encoder's or an encoder-decoder's."""
    transformers = import_hf("transformers")
    plain, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if plain.get("model_type") == Own.model_type:  # whose modelling file is never run
        return plain, True
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    whole = filled_in(config) | {"transformers_weights": getattr(config, "transformers_weights", None)}
    classes = {
        "decoder": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "encoder": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "encoder-decoder": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    }
    return whole, type(config) in classes[architecture_of(whole)]


def _download_weights(name: str, snapshot: Path, config: dict[str, Any]) -> None:
    """Download the missing weight files, all from the commit after which the snapshot's folder is named."""
    hub = import_hf("huggingface_hub")
    download = hub.snapshot_download
    with suppress(hub.errors.EntryNotFoundError):
        hub.hf_hub_download(name, GENERATION, revision=snapshot.name)
    for file in PUBLISHED_FILES[1:] if any(key.endswith("_config") and config[key] for key in config) else ():
        with suppress(hub.errors.EntryNotFoundError):  # a model that also sees or hears has a processor
            hub.hf_hub_download(name, file, revision=snapshot.name)
    if find_entry(snapshot, config) is None:
        download(name, revision=snapshot.name, allow_patterns=[*entry_names(config), ADAPTER_CONFIG])
    entry = find_entry(snapshot, config)
    shards = shard_names(snapshot, entry) if entry else []
    if missing := [shard for shard in shards if not (snapshot / shard).is_file()]:
        download(name, revision=snapshot.name, allow_patterns=missing)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
