"""Where a model's code comes from: megatrain, `transformers` or the user.

Each source builds its model and says what that can do, so the rest of the program need not ask which it has.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices, options_of, refuse_any
from megatrain.config.phases import RATE_SCALES
from megatrain.config.settings import Settings
from megatrain.errors import InputError
from megatrain.models.calling import is_transformers
from megatrain.models.foreign import Architecture, architecture_of, build_foreign, config_of
from megatrain.models.own_layers import obstacle_of_layers, substitutes_in
from megatrain.models.transformer import built_in_model, flops_per_token


class ModelSource(ABC):
    """The defaults are those of a model that megatrain knows nothing of."""

    transformers_config: dict[str, Any] | None = None  # if its weights have the names that `transformers` gives them
    is_buildable = True  # without code that the user has yet to give
    is_built_empty = False  # on the meta device, so that it gets memory and initial weights only once it is split
    draws_own_weights = False  # as it is built. If not, the builder's random draws may be skipped
    needs_casts = True  # of its layers' inputs, to run in 16 bits
    can_classify = True  # with an output layer for a task's labels
    can_grow_vocabulary = False
    has_known_context = True
    has_fused_loss = False  # so that it never holds all of a batch's logits

    @abstractmethod
    def build(self, settings: ModelSettings, labels: list[str] | None) -> nn.Module:
        """Return a new model, with an output layer for the `labels` if there are any."""

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.transformers_config)

    def check(self, settings: Settings, asked: Choices, is_pretrained: bool) -> None:
        """Refuse the settings that the model can't follow."""
        if settings.model.block_lm:
            raise InputError("blank infilling is for the built-in model; leave out your own, or --block-lm")
        if obstacle := self.obstacle_to(settings):
            raise InputError(obstacle)
        layers = ["attention_layer", "feed_forward_layer"]
        refuse_any(asked, [*RATE_SCALES, *layers, "moe_use_upcycling"], "is for the built-in model; remove it")

    def obstacle_to(self, settings: Settings) -> str | None:
        """Return why the model can't be split or recomputed as the settings say, and the way out, or None if it can."""
        if settings.engine.recomputation == "selective":
            # torch does not notice every change in place to a product that it keeps, and the gradient is then wrong.
            return "selective recomputation is for the built-in model; use --recompute-granularity full"
        if layout := settings.parallel.describe():
            return f"only the built-in model can be split as {layout}; the nearest layout has --zero-stage 3 instead"
        return None

    def keeps_documents_apart(self, settings: ModelSettings) -> bool:
        """Return whether documents that share a row can be hidden from each other."""
        return False

    def function_of(self, settings: ModelSettings) -> dict[str, Any]:
        """Return the settings that decide what the model computes."""
        return {}

    def flops_per_token(self, settings: ModelSettings, length: int) -> int:
        """Return the FLOPs of training on a token, or 0 if they are not known."""
        return 0

    def with_vocabulary(self, size: int) -> "ModelSource":
        """Return the source of the same model with so many ids. The built-in model has that from its settings."""
        return self

    def as_stored(self, model: nn.Module) -> "ModelSource":
        """Return the source from which a checkpoint of this `model` is built again."""
        return self

    def record(self) -> dict[str, Any]:
        """Return the keys of a manifest that `recorded_source` reads."""
        return {"built_in_model": False, "transformers_config": self.transformers_config}


class BuiltInSource(ModelSource):
    is_built_empty = can_grow_vocabulary = has_fused_loss = True
    needs_casts = False

    def build(self, settings: ModelSettings, labels: list[str] | None) -> nn.Module:
        if not settings.vocab_size:
            raise InputError("the built-in model needs a vocabulary; pass vocab_size, or a model of your own")
        return built_in_model(settings, labels)

    def check(self, settings: Settings, asked: Choices, is_pretrained: bool) -> None:
        if settings.freezing.lora_rank and not is_pretrained:
            raise InputError("LoRA updates a trained model; give one with --load-pretrained")
        if obstacle := self.obstacle_to(settings):
            raise InputError(obstacle)

    def obstacle_to(self, settings: Settings) -> str | None:
        return obstacle_of_layers(settings)

    def keeps_documents_apart(self, settings: ModelSettings) -> bool:
        return not substitutes_in(settings).crosses_documents

    def function_of(self, settings: ModelSettings) -> dict[str, Any]:
        return settings.architecture()

    def flops_per_token(self, settings: ModelSettings, length: int) -> int:
        return flops_per_token(settings, length)

    def record(self) -> dict[str, Any]:
        return super().record() | {"built_in_model": True}


class TransformersSource(ModelSource):
    """A model that trains as the class that `transformers` has for its config."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.transformers_config = self._config = config

    def build(self, settings: ModelSettings, labels: list[str] | None) -> nn.Module:
        return build_foreign(self._config, labels)

    def with_vocabulary(self, size: int) -> ModelSource:
        if text := self._config.get("text_config"):
            return TransformersSource(self._config | {"text_config": text | {"vocab_size": size}})
        return TransformersSource(self._config | {"vocab_size": size})

    def check(self, settings: Settings, asked: Choices, is_pretrained: bool) -> None:
        fixed = [*options_of(ModelSettings), "reset_attention_mask", "reset_position_ids"]
        if settings.model.vocab_size == config_of(self._config).get_text_config().vocab_size:
            fixed.remove("vocab_size")
        refuse_any(asked, fixed, f"is for the built-in model, not for a {self._config['model_type']}; remove it")
        super().check(settings, asked, is_pretrained)


class UsersSource(ModelSource):
    """The user's `model`, or a function that builds it. A checkpoint has neither.

    `config` is that of the weights which it starts from, if those are a model of `transformers`.
    """

    draws_own_weights = True
    can_classify = has_known_context = False

    def __init__(
        self, model: nn.Module | Callable[..., nn.Module] | None = None, config: dict[str, Any] | None = None
    ) -> None:
        self._model = model
        self.transformers_config = config
        self.is_buildable = model is not None

    def build(self, settings: ModelSettings, labels: list[str] | None) -> nn.Module:
        """Return the user's model. A builder gets the settings if it requires an argument."""
        model = self._model
        if callable(model) and not isinstance(model, nn.Module):
            parameters = inspect.signature(model).parameters.values()
            single = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
            required = [each for each in single if each.default is each.empty]
            if len(required) > 1:
                raise InputError(
                    f"{model!r} requires several arguments; give a builder that takes none, or the settings"
                )
            model = model(settings) if required else model()
        return _trainable(model)

    def as_stored(self, model: nn.Module) -> ModelSource:
        config = self.transformers_config
        return TransformersSource(config) if config and is_transformers(model) else UsersSource()


def recorded_source(run: Mapping[str, Any]) -> ModelSource:
    """Return the source that a manifest or config.json records."""
    if config := run.get("transformers_config"):
        return TransformersSource(config)
    return BuiltInSource() if run["built_in_model"] else UsersSource()


def _trainable(model: object) -> nn.Module:
    """Return the model, unless it is none that the engines can train."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}; give a torch.nn.Module, or a function that builds one"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no trainable parameter; leave at least one with requires_grad")
    for name, module in model.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise InputError(f"the model's layer {name} is lazy; call the model once first, so that it has a size")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"the model's layer {name} has sparse gradients, which ZeRO lacks; pass sparse=False")
    return model
