"""Turns a task's `generation_kwargs` into the choice of each token, by the rules of `transformers`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from megatrain.errors import InputError

# These need more of the model than its logits, or end the text by other rules.
_LACKED = ["guidance_scale", "watermarking_config", "max_time", "stop_strings", "token_healing", "max_length"]


class Decoding:
    """Greedy search or sampling, as `generate` does it with a task's `options` over the model's own `generation`."""

    def __init__(self, options: Mapping[str, Any], generation: Mapping[str, Any], stops: Sequence[int]) -> None:
        own = {name: value for name, value in generation.items() if name != "max_length"}
        asked = {name: value for name, value in options.items() if name != "temperature" or options["do_sample"]}
        self._config = config = GenerationConfig()
        config.update(**GenerationConfig._get_default_generation_params() | {"max_length": None, "eos_token_id": stops})
        config.update(**own)
        unknown = config.update(**asked)
        lacked = [name for name in _LACKED if getattr(config, name, None) not in (None, False, 1)]
        if (config.num_return_sequences or 1) > 1 or config.get_generation_mode() not in ("greedy_search", "sample"):
            lacked.append(config.get_generation_mode().value)
        if names := [*unknown, *lacked]:
            raise InputError(f"it generates with {names[0]}, which megatrain lacks; score an export in the harness")
        self.most = config.max_new_tokens  # the model's own, which `generate` puts before the task's
        ends = config.eos_token_id
        self.stops = [ends] if isinstance(ends, int) else list(ends or ())
        self.temperature = 1.0 if config.do_sample else 0.0  # the task's own is among the rules
        self._rules_for([0], 1, torch.device("cpu"))  # which refuses bad values

    def steering(self, prompt: Tensor, most: int) -> Any:
        """Return what adjusts the logits (1, V) that follow a row's ids (1, S), or None if nothing does."""
        return self._rules_for(prompt.tolist(), most, prompt.device) or None

    def _rules_for(self, prompt: list[int], most: int, device: torch.device) -> LogitsProcessorList:
        config = deepcopy(self._config)
        config.max_length = len(prompt) + most
        config._eos_token_tensor = torch.tensor(self.stops, device=device) if self.stops else None
        model = SimpleNamespace(config=SimpleNamespace(is_encoder_decoder=False))
        model._merge_criteria_processor_list = lambda own, further: own
        ids = torch.tensor([prompt], device=device)
        return GenerationMixin._get_logits_processor(model, config, len(prompt), ids, device=device, model_kwargs={})
