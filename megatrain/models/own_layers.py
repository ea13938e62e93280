"""Finds the layers that take the place of the built-in attention or feed-forward layer, and what they allow."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from megatrain.config.model import ModelSettings
from megatrain.config.named_class import NamedClass, class_of, file_of
from megatrain.config.options import flag_of
from megatrain.config.settings import Settings
from megatrain.errors import InputError
from megatrain.models.backbone import Substitutes
from megatrain.models.layers import LayerBuilder
from megatrain.models.probing import TRIAL_LENGTH, Traits, Unfit, probe
from megatrain.utils.importing import import_named

_CONTRACTS = {"attention": "forward(x, context)", "feed_forward": "forward(x)"}


@dataclass(frozen=True)
class OwnLayer:
    label: str  # for messages, such as `--attention-layer FILE.py:NAME`
    file: Path
    name: str  # in that file
    builder: LayerBuilder
    traits: Traits


def own_layers(settings: ModelSettings) -> dict[str, OwnLayer]:
    """Return the layers by their names in a block: `attention` and `feed_forward`.

    A family's new kind of layer is added to `named`, and is then built, split, planned and exported as a user's is.
    """
    named = settings.named_layers
    return {place: _tried(name, _imported(name, place), place, settings) for place, name in named.items()}


def substitutes_in(settings: ModelSettings) -> Substitutes:
    """Return what the backbone needs to know of those layers."""
    layers = own_layers(settings)
    return Substitutes(
        **{place: layer.builder for place, layer in layers.items()},
        is_cacheable=all(layer.traits.is_cacheable for layer in layers.values()),
        is_random=any(layer.traits.is_random for layer in layers.values()),
        crosses_documents=next((layer.label for layer in layers.values() if layer.traits.crosses_documents), None),
    )


def obstacle_of_layers(settings: Settings) -> str | None:
    """Return why the layers can't be trained with these settings, and the way out, or None if they can."""
    tensor, context = settings.parallel.tensor_model_parallel_size, settings.parallel.context_parallel_size
    for layer in own_layers(settings.model).values():
        traits = layer.traits
        if tensor > 1 and traits.undivided:
            return (
                f"--tensor-model-parallel-size {tensor} can't divide {traits.undivided} of {layer.label}; make each "
                "matrix a megatrain.Linear that is only called, or use ZeRO or a pipeline instead"
            )
        if not traits.is_cacheable and (context > 1 or settings.infilling.mem_length):
            flag = f"--context-parallel-size {context}" if context > 1 else "--mem-length"
            return (
                f"{flag} would give {layer.label} only some of the positions that it mixes; leave it out, or mix them "
                "only in an attention layer's context.attend, and set its is_cacheable"
            )
        if traits.crosses_documents and (settings.data.reset_attention_mask or settings.model.block_lm):
            return f"{layer.label} can't keep apart the texts of a row; remove --reset-attention-mask or --block-lm"
        if traits.branches and settings.engine.zero_stage > 1:
            return (
                f"{layer.label} uses other parameters for other inputs, and ZeRO stage {settings.engine.zero_stage} "
                "needs every rank to use the same; use stage 1, or call every part even on no tokens"
            )
        if traits.changes_products and settings.engine.recomputation == "selective":
            return (
                f"{layer.label} changes a product in place, which selective recomputation would keep so; compute a "
                "new tensor, or use --recompute-granularity full"
            )
    return None


def _imported(name: str, place: str) -> LayerBuilder:
    flag = flag_of(f"{place}_layer")
    if not isinstance(name, NamedClass):
        raise InputError(
            f"the weights are for a layer of your own, and megatrain runs no code that a run folder names; give "
            f"{flag} {name if ':' in name else f'FILE.py:{name}'}"
        )
    return name.given or import_named(name, flag)


@lru_cache(maxsize=8)
def _tried(reference: str, builder: LayerBuilder, place: str, settings: ModelSettings) -> OwnLayer:
    label = f"{flag_of(f'{place}_layer')} {reference}"
    longest = max(settings.max_position_embeddings or 0, TRIAL_LENGTH)
    # The data may have yet to decide the vocabulary.
    settings = replace(settings, vocab_size=settings.vocab_size or 256, max_position_embeddings=longest)
    try:
        traits = probe(builder, settings, place == "attention")
    except Unfit as error:
        raise InputError(f"{label} {error}") from None
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{label} failed on a few tokens ({type(error).__name__}: {error}); make it an nn.Module that takes the "
            f"settings, can be built on the meta device, and has {_CONTRACTS[place]}"
        ) from error
    return OwnLayer(label, file_of(reference), class_of(reference), builder, traits)
