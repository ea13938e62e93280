"""How far a new run may grow its model to fit its data."""

from dataclasses import dataclass

from megatrain.assembly.start_point import StartPoint
from megatrain.config.options import Choices
from megatrain.config.settings import Settings

_LONGEST_FOR_A_NEW_MODEL = 8192


@dataclass(frozen=True)
class Growth:
    """By default there is none, as for a run that has begun."""

    longest: int | None = None  # that --seq-length may become
    adds_characters: bool = False  # to a char tokenizer, and their rows to the embedding

    @classmethod
    def of(cls, settings: Settings, asked: Choices, start_point: StartPoint, is_own_model: bool) -> "Growth":
        if start_point.checkpoint:
            return cls()
        has_context = start_point.weights is not None or bool(asked.keys() & {"max_position_embeddings", "preset"})
        context = settings.model.max_position_embeddings if has_context else _LONGEST_FOR_A_NEW_MODEL
        fits = settings.tables.fit_seq_length
        if fits is None:
            fits = "seq_length" not in asked and not is_own_model  # whose context is not known
        is_resizable = start_point.weights is None or (start_point.weights.is_built_in and not is_own_model)
        return cls(context if fits else None, is_resizable and not settings.tables.drop_unknown_characters)
