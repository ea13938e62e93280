"""What a model's folder says beyond the config that `transformers` builds from it, and an export must say again.

Other readers, such as `transformers` 4 and inference engines, know some fields only under their older names.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.convert.families.registry import filled_in
from megatrain.errors import InputError, import_hf
from megatrain.models.foreign import OWN_CLASSIFIER
from megatrain.utils.files import write_json

PUBLISHED_FILES = ["config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
_OF_THE_ORIGINAL = {"_name_or_path", "auto_map", "transformers_weights", "id2label", "label2id", "num_labels"}
_OF_THE_ORIGINAL |= {"_num_labels", "problem_type", "finetuning_task", OWN_CLASSIFIER}


def read_published(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's config.json and of its processors' configs, by file name."""
    files = {}
    for path in filter(Path.is_file, (folder / name for name in PUBLISHED_FILES)):
        try:
            files[path.name] = json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged; copy it again") from None
    return files


def write_published(published: dict[str, Any], folder: Path) -> None:
    """Add the processors' files to an export, and to its config.json the fields that older readers need.

    `transformers` has the last word: fields are added only if it reads the same model from them.
    """
    path = folder / "config.json"
    config, before = json.loads(path.read_bytes()), _as_read(folder)
    if (whole := published.get("config.json", config))["model_type"] != config["model_type"]:
        published = {"config.json": whole.get("text_config") or {}}  # only the text model has trained
    for name in published.keys() & PUBLISHED_FILES[1:]:
        write_json(folder / name, published[name])
    originals: list[dict[str, Any]] = [published.get("config.json", {}), {}]
    for original in originals:
        write_json(path, _with_older_names(config, original))
        with suppress(Exception):  # each class has checks of its own, which raise many kinds
            if _includes(_as_read(folder), before):
                return
    write_json(path, config)


def _as_read(folder: Path) -> dict[str, Any]:
    return filled_in(import_hf("transformers").AutoConfig.from_pretrained(folder, trust_remote_code=False))


def _includes(whole: Any, part: Any) -> bool:
    if not (isinstance(whole, dict) and isinstance(part, dict)):
        return whole == part
    return all(name in whole and _includes(whole[name], value) for name, value in part.items())


def _with_older_names(config: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """Return a config and its inner ones with the fields of the `original` that `transformers` has renamed."""
    nested = [name for name, value in config.items() if name.endswith("_config") and isinstance(value, dict)]
    inner = {name: _with_older_names(config[name], original.get(name) or {}) for name in nested}
    dropped = {name: value for name, value in original.items() if name not in _OF_THE_ORIGINAL}
    dtype = {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    return _older_rope(config) | dropped | config | inner | dtype


def _older_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    older: dict[str, Any] = {}
    if window := rope.get("sliding_attention"):
        older |= dict.fromkeys(["rope_local_base_freq", "local_rope_theta"], window.get("rope_theta"))
        older["global_rope_theta"] = (rope.get("full_attention") or {}).get("rope_theta")
    rope = rope.get("full_attention") or rope
    older |= {name: rope[name] for name in ["rope_theta", "partial_rotary_factor"] if name in rope}
    if config.get("model_type", "").startswith("gpt_neox"):
        older |= {"rotary_emb_base": rope.get("rope_theta"), "rotary_pct": rope.get("partial_rotary_factor")}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {name: value for name, value in rope.items() if name not in older}
        if config.get("model_type") == "phi3" and rope.keys().isdisjoint(["factor", "attention_factor"]):
            # Its older class takes exactly these three fields.
            factors = {name: rope.get(name) for name in ["short_factor", "long_factor"]}
            older["rope_scaling"] = {"type": rope["rope_type"]} | factors
    return {name: value for name, value in older.items() if value is not None}
