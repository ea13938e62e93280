"""Reads the header of a data set's README.md, through the libraries that define it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatrain.errors import InputError
from megatrain.storage.paths import is_file
from megatrain.utils.reading import check_nesting, read_text

_KEYS = {"configs", "dataset_info", "task_categories", "size_categories"}  # any other header is not a data set's
_LONGEST = 2**22
# A configuration may also hold options for the library's readers. These change no row, or are found from the file.
_UNDERSTOOD = {
    "data_files",
    "data_dir",
    "default",
    "features",
    "description",
    "version",
    "sep",
    "delimiter",
    "encoding",
}


@dataclass(frozen=True)
class Configuration:
    data_dir: str = ""
    patterns: dict[str, list[str]] | None = None  # of each split, unless the files' names decide
    features: Any = None
    siblings: int | None = None  # the other configurations, if the card lists any at all


def read_card(folder: Path) -> dict[str, Any]:
    """Return the YAML header of a folder's README.md. It is empty unless it describes a data set."""
    text, header = _text_of(folder / "README.md"), None
    try:
        if text.lstrip().startswith("---"):
            from huggingface_hub.repocard import REGEX_YAML_BLOCK

            header = yaml.safe_load(found[2]) if (found := REGEX_YAML_BLOCK.search(text)) else {}
    except (yaml.YAMLError, RecursionError):
        if "\nconfigs:" in text:
            raise InputError(f"the header of {folder / 'README.md'} is not valid YAML; mend it") from None
    try:
        beside = yaml.safe_load(_text_of(folder / ".huggingface.yaml"))
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{folder / '.huggingface.yaml'} is not valid YAML; mend it") from None
    card = {key: value for each in (header, beside) if isinstance(each, dict) for key, value in each.items()}
    check_nesting(card, f"the card of {folder}")
    return {key: card[key] for key in _KEYS & card.keys()}


def configuration_in(card: dict[str, Any], wanted: str, name: str) -> Configuration:
    """Return the configuration that is `wanted`, or the default one. `name` is the data set's."""
    from datasets.data_files import sanitize_patterns
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData

    try:
        data = DatasetCardData(**card)
        listed = MetadataConfigs.from_dataset_card_data(data) or MetadataConfigs(default={})
        if (wanted := wanted or listed.get_default_config_name()) not in listed:
            known = list(map(str, listed))
            raise InputError(
                f"{name} has the configurations {', '.join(known[:20])}; choose one, as in {name}#{known[0]}"
                if card.get("configs")
                else f"{name} has no configuration {wanted}; leave it out, or choose a split as in {name}#:{wanted}"
            )
        chosen = listed[wanted]
        if others := sorted(chosen.keys() - _UNDERSTOOD):
            raise InputError(
                f"the card of {name} reads its files with the option {others[0]}, which megatrain lacks; load it with "
                "datasets, and give the folder that save_to_disk writes"
            )
        infos = DatasetInfosDict.from_dataset_card_data(data)
        info = infos.get(wanted) if card.get("configs") else next(iter(infos.values()), None)
        return Configuration(
            str(chosen.get("data_dir") or ""),
            sanitize_patterns(chosen["data_files"]) if chosen.get("data_files") else None,
            chosen.get("features") or (info.features if info else None),
            len(listed) - 1 if card.get("configs") else None,
        )
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = " ".join(str(error).split())[:200]
        raise InputError(f"datasets can't read the card of {name} ({problem}); name the files instead") from None


def _text_of(path: Path) -> str:
    return read_text(path, _LONGEST) if is_file(path) else ""
