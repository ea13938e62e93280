"""Reads a LoRA adapter through `peft`, which decides what it means.

The base's files stay mapped, and `peft` merges one layer at a time as it is read, so no rank holds the whole model.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from megatrain.contracts import tensors_of
from megatrain.convert.adapters.writing import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NOTES, PREFIX, Adapter, Factors
from megatrain.convert.weight_files import LazyTensors, from_safetensors
from megatrain.errors import InputError, import_hf
from megatrain.models.foreign import REGRESSION, auto_class, labels_in
from megatrain.models.lora import is_linear, is_transposed

_NAME = "default"  # of the adapter, in peft
_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight", "classification_head.out_proj.weight")
_UNGIVEN = 15 / 1024  # fills the rows that a base gains, until the adapter gives them
_TOLERANCE = 1e-3
_PLAIN_STARTS = [True, False, None, "gaussian", "eva", "orthogonal"]  # which leave the base as it is


class AdapterFolder:
    """An adapter's files. `source` names them in messages."""

    def __init__(self, folder: Path, source: str) -> None:
        self.folder, self.source = folder, source
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise InputError(f"{source} has no {ADAPTER_WEIGHTS}; save it again with save_pretrained")
        self.tensors = from_safetensors([folder / ADAPTER_WEIGHTS], is_strict=True)
        try:
            self.config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
            with safe_open(folder / ADAPTER_WEIGHTS, framework="pt") as file:
                self.notes = dict(json.loads((file.metadata() or {}).get(NOTES, "{}")))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{source} is a damaged adapter ({error}); copy it again") from None
        if (kind := self.config.get("peft_type")) != "LORA":
            raise InputError(f"{source} is a {kind} adapter, and no LoRA; merge it in peft, with merge_and_unload")
        if self.config.get("megatron_config"):  # with which peft imports a module that the file names
            raise InputError(f"{source} is for Megatron's layers; merge it in peft, with merge_and_unload")
        if not self.config.get("base_model_name_or_path"):
            raise InputError(f"{source} does not name its base; set base_model_name_or_path in its {ADAPTER_CONFIG}")
        self.base = str(self.config["base_model_name_or_path"])

    def labels(self, base_config: dict[str, Any]) -> list[str] | None:
        """Return a classifier's classes. `peft` stores only its head, so those of other programs are numbered."""
        if self.notes or self.config.get("task_type") != "SEQ_CLS":
            return self.notes.get("labels")
        head = next((shape for key, (shape, _) in self.tensors.items() if key.removeprefix(PREFIX) in _HEADS), None)
        known = labels_in(base_config)
        if head is None or (known and len(known) == head[0]):
            return known
        return [str(number) for number in range(head[0])] if head[0] > 1 else REGRESSION

    def vocabulary(self, tables: list[str], before: int) -> int:
        """Return the rows of the embedding that it was trained with, given the names of that and the output layer."""
        keys = {f"{PREFIX}{name}{wrapped}.weight" for name in tables for wrapped in ("", ".base_layer")}
        held = [self.tensors[key][0][0] for key in keys & self.tensors.keys()]
        tokens = self.config.get("trainable_token_indices") or []
        tokens = [token for own in tokens.values() for token in own] if isinstance(tokens, dict) else tokens
        return max([*(held or [before]), *(token + 1 for token in tokens)])


class Adapted:
    """A base with an adapter on it: its config, and its merged tensors under the names that it has in memory."""

    def __init__(self, adapter: AdapterFolder, base: Path, config: dict[str, Any], labels: list[str] | None) -> None:
        self._adapter = adapter
        self._peft = import_hf("peft")
        self.labels = labels
        self._merged = lru_cache(maxsize=1)(self._merge)
        with self._refusing(), torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)  # some kinds draw as they load, and all ranks must agree
            self._model, made_up = self._base_model(base, config)
            self._inject()
            self._wrappers = dict(self._outermost_wrappers(self._model, ""))
            self.tensors = self._tensors(made_up)
        self.config = self._model.config
        self.config.architectures = [type(self._model).__name__]

    def as_plain(self) -> Adapter | None:
        """Return its updates and whole tensors, or None if it is more than its base plus `up @ down`."""
        config = self._adapter.config
        if config.get("init_lora_weights") not in _PLAIN_STARTS or config.get("layer_replication"):
            return None
        updates: dict[str, Factors] = {}
        replaced: dict[str, Tensor] = {}
        for name, layer in self._wrappers.items():
            if isinstance(layer, self._peft.utils.ModulesToSaveWrapper):
                replaced |= {f"{name}.{key}": values for key, values in self._merged(name).items()}
            elif type(layer) is self._peft.tuners.lora.Linear and not layer.lora_variant:
                down, up = (side[_NAME].weight.detach().float() for side in (layer.lora_A, layer.lora_B))
                updates[name] = Factors(down, up, layer.scaling[_NAME])
        if len(self._adapter.tensors) != 2 * len(updates) + len(replaced):
            return None
        return Adapter(updates, replaced, any(self._wrappers[name].fan_in_fan_out for name in updates))

    def _base_model(self, base: Path, config: dict[str, Any]) -> tuple[Any, set[str]]:
        """Return the base with the adapter's head and vocabulary, and the names of the tensors that its files lack."""
        classes = {"id2label": dict(enumerate(self.labels))} if self.labels else {}
        safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        model, report = auto_class(config, self.labels).from_pretrained(
            base, dtype="auto", ignore_mismatched_sizes=True, **classes, **safely
        )
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        self._tables = [name for name, module in model.named_modules() if any(module is each for each in tables)]
        before = len(tables[0].weight)
        if (rows := self._adapter.vocabulary(self._tables, before)) != before:
            model.resize_token_embeddings(rows, mean_resizing=False)
            for name in self._tables:
                model.get_submodule(name).weight[before:] = _UNGIVEN
        return model.eval(), {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}

    def _inject(self) -> None:
        model, folder = self._model, str(self._adapter.folder)
        backbone = f"{PREFIX}{model.base_model_prefix}."
        bare = {key.removeprefix(PREFIX).partition(".")[0] for key in self._adapter.tensors}
        is_of_backbone = not bare & dict(model.named_children()).keys()
        config = self._peft.LoraConfig.from_pretrained(folder)
        if config.task_type == "SEQ_CLS" and self.labels and not is_of_backbone:
            kind = self._peft.PeftModelForSequenceClassification
        else:
            kind, config.task_type = self._peft.PeftModel, None
        adapted = kind.from_pretrained(model.base_model if is_of_backbone else model, folder, config=config)
        for module in adapted.modules():
            if isinstance(module, self._peft.utils.ModulesToSaveWrapper):
                module.modules_to_save.float()  # or the second load would round them to the base's type too
        report = adapted.load_adapter(folder, _NAME, torch_device="cpu")
        strays = [key for key in report.unexpected_keys if is_of_backbone or key.startswith(backbone) or self.labels]
        strays = [key for key in strays if ".modules_to_save." not in key]  # peft saves a grown table twice
        if keys := [*report.missing_keys, *strays]:
            raise ValueError(f"{keys[0].removeprefix(PREFIX)} is in only one of the two")
        adapted.eval()

    def _outermost_wrappers(self, module: nn.Module, start: str) -> Iterator[tuple[str, Any]]:
        kinds = (self._peft.tuners.tuners_utils.BaseTunerLayer, self._peft.utils.other.AuxiliaryTrainingWrapper)
        for name, child in module._modules.items():
            if isinstance(child, kinds):
                yield start + name, child
            elif child is not None:
                yield from self._outermost_wrappers(child, f"{start}{name}.")

    def _tensors(self, made_up: set[str]) -> LazyTensors:
        """Return each tensor, without those that neither the base's files nor the adapter hold."""
        held = {name: values.detach() for name, values in tensors_of(self._model).items()}
        inside = tuple(f"{name}." for name in self._wrappers)
        tensors: LazyTensors = {
            name: (list(values.shape), partial(torch.as_tensor, values))
            for name, values in held.items()
            if not name.startswith(inside) and name not in made_up
        }
        kinds = set()
        for module, wrapper in self._wrappers.items():
            is_replaced = isinstance(wrapper, self._peft.utils.ModulesToSaveWrapper)
            for key, like in tensors_of(self._plain_layer(wrapper)).items():
                if is_replaced or f"{module}.{key}" not in made_up:
                    tensors[f"{module}.{key}"] = (list(like.shape), partial(self._tensor, module, key))
            if type(wrapper) not in kinds or module in self._tables:  # so that what can't be merged is refused now
                kinds.add(type(wrapper))
                self._merged(module)
        for name in self._tables:
            wrapper = self._wrappers.get(name)
            is_updated = isinstance(wrapper, self._peft.tuners.lora.LoraLayer)  # which would hide such a row
            rows: Any = self._plain_layer(wrapper).weight if is_updated else tensors[f"{name}.weight"][1]()
            if rows.eq(_UNGIVEN).all(1).any():
                raise ValueError(f"it has more tokens than its base, and no rows of {name} for them")
        return tensors

    def _plain_layer(self, wrapper: Any) -> nn.Module:
        if isinstance(wrapper, self._peft.utils.ModulesToSaveWrapper):
            return wrapper.modules_to_save[_NAME]
        return getattr(wrapper, "token_adapter", wrapper).get_base_layer()

    def _tensor(self, module: str, key: str) -> Tensor:
        with self._refusing():
            return self._merged(module)[key]

    @torch.no_grad()
    def _merge(self, module: str) -> dict[str, Tensor]:
        """Merge a copy of one layer, in fp32. So a tied pair, of which only one is adapted, comes apart."""
        layer = deepcopy(self._wrappers[module]).float()
        probe = _probe_for(self._plain_layer(layer))
        expected = None if probe is None else layer(probe)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            layer = layer.get_base_layer()
        if any(self._outermost_wrappers(layer, "")):
            raise ValueError(f"{module} is adapted in two ways at once")
        if expected is not None and (layer(probe) - expected).norm() > _TOLERANCE * expected.norm():
            raise ValueError(f"once merged, {module} gives other results")
        return {key: values.detach() for key, values in tensors_of(layer).items()}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turn whatever `peft` and `transformers` raise into one error, and hide their remarks and progress bars."""
        logging = import_hf("transformers").logging
        verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"peft can't merge {self._adapter.source} into {self._adapter.base} ({cause}); check its "
                f"{ADAPTER_CONFIG}, and that this is the base that it was trained on"
            ) from None
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()


def _probe_for(layer: nn.Module) -> Tensor | None:
    """Return an input with which to check a linear layer's merge, or None for another kind of layer."""
    if not is_linear(layer):
        return None
    inputs = layer.get_parameter("weight").shape[0 if is_transposed(layer) else 1]
    return torch.randn(1, 2, inputs, generator=torch.Generator().manual_seed(0))
