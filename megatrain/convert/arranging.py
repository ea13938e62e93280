"""Finds each tensor of a `transformers` model in its files, by the rules of `from_pretrained`, and loads none."""

import math
import re
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from megatrain.contracts import tensors_of
from megatrain.convert.weight_files import LazyTensors
from megatrain.errors import import_hf

_Inputs = list[tuple[str, str]]  # of a converter: the files' keys, each with the pattern that it matched


class Arrangement:
    """The files' tensors under the model's names. `model` may be on the meta device.

    Most are only renamed. Some are made of several, as a mixture's experts are stacked, and those one at a time.
    """

    def __init__(self, model: Any, stored: LazyTensors) -> None:
        self._model = model
        self._stored = stored
        self._wanted = tensors_of(model)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._wanted.items()}
        self._tensors: LazyTensors = {}
        self._conversions: dict[str, tuple[Any, _Inputs]] = {}
        self._converted = lru_cache(maxsize=1)(partial(self._convert, load=lambda key: stored[key][1]()[...].float()))
        unmatched = self._match()
        for first in self._conversions:
            for name, outline in self._convert(first, lambda key: torch.empty(stored[key][0], device="meta")).items():
                self._tensors[name] = (list(outline.shape), partial(self._output, first, name))
        tied = {self._wanted[name]: tensor for name, tensor in self._tensors.items() if name in self._wanted}
        self._tensors = {name: tied[each] for name, each in self._wanted.items() if each in tied} | self._tensors
        ignored = [r"(^|\.)position_ids$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        self.unused = [key for key in unmatched if not any(re.search(pattern, key) for pattern in ignored)]

    @property
    def found(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the files hold."""
        return {name: tuple(shape) for name, (shape, _) in self._tensors.items()}

    @property
    def is_complete(self) -> bool:
        return self.found == self.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        shape, opened = self._tensors[name]
        width = math.prod(shape[1:]) or 1
        first = start // width
        rows = opened()[first : -(-stop // width)] if shape else opened()[...]
        return rows.reshape(-1)[start - first * width : stop - first * width].to(self._wanted[name].dtype)

    def close(self) -> None:
        self._converted.cache_clear()

    def _match(self) -> list[str]:
        """Give each key of the files to the tensor that it is, or is a part of, and return those of none."""
        loading = import_hf("transformers.core_model_loading")
        rules = import_hf("transformers.conversion_mapping").get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = self._model.base_model_prefix
        unmatched = []
        for key in sorted(self._stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._wanted)
            if name not in self._wanted and key in self._wanted:
                name, pattern = key, None
            if name not in self._wanted:
                unmatched.append(name)
            elif pattern is None:
                self._tensors.setdefault(name, self._stored[key])
            else:
                self._conversions.setdefault(name, (by_pattern[pattern], []))[1].append((key, pattern))
        return unmatched

    def _convert(self, first: str, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Return the tensors that one converter makes, of which `first` is the first."""
        rule, inputs = self._conversions[first]
        converter = deepcopy(rule)
        for key, pattern in inputs:
            converter.add_tensor(first, key, pattern, partial(load, key))
        made = converter.convert(first, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def _output(self, first: str, name: str) -> Tensor:
        return self._converted(first)[name]
