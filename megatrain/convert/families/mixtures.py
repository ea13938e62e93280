"""What the families with experts share."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config
from megatrain.convert.families.llama import LlamaLike, Modules, feed_forward_modules
from megatrain.convert.weight_files import LazyTensors


class MixtureLike(LlamaLike):
    mixture = "mlp"  # its module in the files
    projections = ("gate_proj", "up_proj", "down_proj")  # of an expert

    def read_config(self, config: Config) -> ModelSettings:
        settings = super().read_config(config)
        if not settings.expert_layers or "router_aux_loss_coef" not in config:
            return settings
        weight = config["router_aux_loss_coef"] / settings.losses_in_transformers
        return replace(settings, moe_loss_coeff=weight, moe_balance_across_layers=True)

    def obstacle(self, config: Config) -> str | None:
        chosen = config["num_experts_per_tok"]
        return super().obstacle(config) if chosen else f"num_experts_per_tok {chosen}"

    def write_config(self, settings: ModelSettings) -> Config:
        config = super().write_config(settings) | {"num_experts_per_tok": settings.topk}
        weight = 0.0 if settings.balancing_type == "none" else settings.moe_loss_coeff
        return config | {"router_aux_loss_coef": weight * settings.losses_in_transformers}

    def modules_of(self, module: str, settings: ModelSettings) -> dict[str, int | None]:
        if not (found := re.match(r"feed_forward\.experts\.(\d+)", module)):
            return super().modules_of(module, settings)
        theirs = f"{self.mixture}.experts.{found[1]}"
        return feed_forward_modules(found[0], theirs, settings.expert_size, self.projections)[module]

    def block_modules(self, settings: ModelSettings) -> Modules:
        return super().block_modules(settings) | {"feed_forward.router": {f"{self.mixture}.gate": None}}

    def usual_tensors(self, tensors: LazyTensors, config: Config) -> LazyTensors:
        """Unstack the experts of a model that was saved as `transformers` holds it in memory."""
        usual: LazyTensors = {}
        gate, up, down = self.projections
        for key, (shape, opened) in tensors.items():
            found = re.fullmatch(r"(.*)\.mlp\.experts\.(gate_up|down)_proj", key)
            if not found or len(shape) != 3:
                usual[key.replace(".mlp.gate.", f".{self.mixture}.gate.")] = (shape, opened)
                continue
            names = [gate, up] if found[2] == "gate_up" else [down]
            rows = shape[1] // len(names)
            for expert in range(shape[0]):
                for index, name in enumerate(names):
                    part = partial(_rows_of_expert, opened, expert, slice(index * rows, (index + 1) * rows))
                    usual[f"{found[1]}.{self.mixture}.experts.{expert}.{name}.weight"] = ([rows, shape[2]], part)
        return usual


def _rows_of_expert(opened: Any, expert: int, rows: slice) -> Any:
    return opened()[expert, rows]
