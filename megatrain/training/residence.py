"""Gives a model its memory and its initial weights, in one of two ways."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from megatrain.config.settings import Settings
from megatrain.contracts import TensorSource
from megatrain.engine.backends import Backend
from megatrain.engine.phased import PhasedEngine
from megatrain.engine.user_model import UserModel
from megatrain.models.deferred import DeferredWeights
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.lora import merge_updates, remove_updates
from megatrain.models.model_source import ModelSource
from megatrain.parallel.placement import Placement, allocate


class Residence:
    """The built-in model's way: it is built on the meta device, and each rank gives memory only to its own part."""

    device = "meta"  # on which layers are added to the model

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend

    def building(self) -> AbstractContextManager[object]:
        """Surround the making of the model."""
        return torch.device("meta")

    def keeping(self, model: nn.Module) -> AbstractContextManager[object]:
        """Surround all that changes the model, from its freezing on."""
        return nullcontext()

    def placed(self, model: nn.Module, placement: Placement) -> AbstractContextManager[object]:
        """Take the model once it is split, and surround the making of its phases, which may copy it."""
        with self._backend.sharding() as shard:
            allocate(model, placement, self._backend.dtype, shard)
        return nullcontext()

    def initial_weights(self, model: nn.Module, parts: Sequence[nn.Module], loaded: Collection[str]) -> TensorSource:
        """Get the model ready for the engine. `parts` are the phases' modules. `loaded` tensors need no values."""
        return InitialWeights(self._settings.model, self._settings.training.seed)

    def training(
        self, model: nn.Module, engine: PhasedEngine, close: Callable[[], object]
    ) -> AbstractContextManager[object]:
        """Surround the run, from when the engine has its weights. `close` closes the engine."""
        return nullcontext()


class InPlace(Residence):
    """The model trains as its own code built it, and is afterwards plain again, unless it was born sharded."""

    device = "cpu"

    def __init__(self, source: ModelSource, settings: Settings, backend: Backend) -> None:
        super().__init__(settings, backend)
        self._is_sharded = settings.engine.zero_stage == 3
        self._deferred = DeferredWeights(skips_draws=not source.draws_own_weights)
        self._is_deferred = not source.draws_own_weights or (self._is_sharded and backend.mesh.world.size > 1)

    def building(self) -> AbstractContextManager[object]:
        return self._deferred if self._is_deferred else nullcontext()

    @contextmanager
    def keeping(self, model: nn.Module) -> Iterator[None]:
        """Leave the model as trainable as it came, and with no LoRA on it, even if the run is refused."""
        trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        try:
            yield
        finally:
            remove_updates(model)
            for name in trainable:
                model.get_parameter(name).requires_grad_()

    def placed(self, model: nn.Module, placement: Placement) -> AbstractContextManager[object]:
        return self.building()

    def initial_weights(self, model: nn.Module, parts: Sequence[nn.Module], loaded: Collection[str]) -> TensorSource:
        self._deferred.settle(model)
        self._user_model = UserModel(model, parts, self._deferred, loaded, self._backend, self._is_sharded)
        return self._user_model

    @contextmanager
    def training(self, model: nn.Module, engine: PhasedEngine, close: Callable[[], object]) -> Iterator[None]:
        self._user_model.forget_initial_weights()
        can_gather = self._backend.mesh.world.size == 1  # after an error, the other ranks may not be there
        try:
            yield
            can_gather = True
        finally:
            if self._user_model.is_given_back and can_gather:
                trained = [(name, values.cpu()) for name, values in engine.whole_weights()]
                close()
                self._user_model.give_back(trained)
                merge_updates(model)


def residence_of(source: ModelSource, settings: Settings, backend: Backend) -> Residence:
    return Residence(settings, backend) if source.is_built_empty else InPlace(source, settings, backend)
