"""Declares a task that reads tables. It imports no torch, so that `--help` can list every task's flags quickly."""

from dataclasses import dataclass

from megatrain.config.options import options_of

# Every task takes these flags of `TableSettings`.
_COMMON_FLAGS = ("text_columns", "label_column", "header", "fit_seq_length", "drop_unknown_characters")


@dataclass(frozen=True)
class TaskKind:
    builder: str  # MODULE:NAME of what makes a `TableTask` of `TaskInputs`
    settings: type | None = None  # a dataclass of its own flags
    cloze_flags: tuple[str, ...] = ()  # which of `pattern` and `label_words` it takes
    inherited_flags: tuple[str, ...] = ()  # its own flags that `evaluate` takes from the run
    has_output_layer: bool = False  # with one output for each of `TableTask.head_labels`
    reads_sentence_lists: bool = False  # whether a file to evaluate may have one text on each line
    added_characters: str = ""  # those that it writes around a row's text, which a char tokenizer needs
    architectures: tuple[str, ...] = ("decoder",)  # of the models that it trains
    has_reference: bool = False  # whether it is a `ComparingTask`, whose loss needs the model that the run began as
    rate_scale: float = 1.0  # on finetuning's default learning rate
    keeps_dropout: bool = True  # whether a pretrained model's dropout is its default

    def takes(self, flag: str) -> bool:
        own = options_of(self.settings) if self.settings else ()
        return flag in (*_COMMON_FLAGS, *self.cloze_flags, *own)

    def needs_output_layer(self, pattern: str | None) -> bool:
        """Return whether the model needs a layer for the labels. With a pattern, its own layer scores them."""
        return self.has_output_layer and not pattern
