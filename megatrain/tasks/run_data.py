"""A run's data once it is open, and what that data must suit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatrain.config.settings import Settings, TokenizerSettings, TrainingSettings
from megatrain.contracts import Task
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Collate, Examples, RunningTotal
from megatrain.data.schedule import Blend, DataSchedule
from megatrain.data.streams import Stream
from megatrain.data.text.corpus import Corpus
from megatrain.data.tokenizers.adding import with_chat_tokens
from megatrain.data.tokenizers.kinds import CharTokenizer, Tokenizer
from megatrain.errors import InputError
from megatrain.tasks.past_text import PastText
from megatrain.tasks.table_task import Rows

_TOKENS_TO_SCORE, _EXAMPLES_TO_SCORE = 2**19, 1024
NOTHING_READ = PastText()


@dataclass(frozen=True)
class Learner:
    """The model that is to read the data. By default it can't grow to fit that, as in a run that has begun."""

    tokenizer: Tokenizer | None = None  # of the weights that it starts from
    architecture: str = "decoder"
    keeps_documents_apart: bool = True  # when they share a row
    longest: int | None = None  # that --seq-length may become
    adds_characters: bool = False  # to a char tokenizer, and their rows to the embedding
    adds_tokens: bool = False  # the special ones that the flags name, and their rows
    past: PastText = NOTHING_READ

    def fitted(self, tokenizer: Tokenizer, settings: TokenizerSettings) -> tuple[Tokenizer, range]:
        """Return the tokenizer with the flags' special tokens and chat template, and the ids that it has gained."""
        fitted = with_chat_tokens(tokenizer, settings)
        if (gained := range(tokenizer.vocab_size, fitted.vocab_size)) and not self.adds_tokens:
            raise InputError(
                f"the model has no row for {fitted.spelling(gained[0])!r}; only a new run of a language model that "
                "megatrain builds can add one, so train with --load-pretrained and another --save"
            )
        return fitted, gained


@dataclass(frozen=True)
class RunData:
    training: Blend  # of no sources, if the run reads a stream
    has_epochs: bool  # which end with a short batch, and are counted
    fingerprints: list[dict[str, Any]]  # of each source: its name, size, share and fingerprint
    tokenizer: Tokenizer | None
    vocab_size: int | None
    tokens_per_sample: int = 0  # 0 unless the samples are packed text
    validation: Mapping[str, HeldOut] = field(default_factory=dict)
    test: HeldOut | None = None
    stream: Stream | None = None
    collate: Collate | None = None
    labels: list[str] | None = None  # the classes of a classifier's output layer
    task: Task | None = None  # if the data decides it
    columns: dict[str, Any] = field(default_factory=dict)  # the settings that a table has settled
    seq_length: int | None = None  # that fits the tables' rows
    rows: Rows | None = None  # the training examples, if they come from a table
    tokens_per_row: int = 0  # of those examples on average, if all their batches suit one compiled block
    past: PastText = NOTHING_READ
    gained_ids: range = range(0)  # the special tokens that this run adds

    @property
    def found_settings(self) -> dict[str, Any]:
        """The settings whose values only the data could tell."""
        return self.columns | ({"vocab_size": self.vocab_size} if self.vocab_size else {})

    def data_schedule(self, training: TrainingSettings) -> DataSchedule:
        epoch_size = len(self.training.sources[0]) if self.has_epochs else None
        return DataSchedule.straight(self.training, training.global_batch_size, epoch_size, training.rampup_batch_size)

    def token_counter(self) -> Callable[[int], int]:
        """Return what counts the tokens, without padding, in a run's first samples. It gives 0 if they are no text."""
        if self.rows is None:
            return lambda samples: round(self.past.tokens_in(samples, self.tokens_per_sample))
        (examples,) = self.training.sources
        assert isinstance(examples, Examples)
        return RunningTotal(examples, self.rows.token_counts)

    def iterations_in_an_epoch(self, global_batch_size: int) -> int:
        """Return the iterations in one pass over the data, or 0 for a stream, whose length is not known."""
        return -(-sum(map(len, self.training.sources)) // global_batch_size)


def samples_to_score(settings: Settings, tokens_per_sample: int = 0) -> int:
    """Return the most samples of a set that is not scored whole. By default, the batch size has no say in it."""
    if (batches := settings.reports.eval_iters) is not None:
        return batches * settings.training.global_batch_size
    return -(-_TOKENS_TO_SCORE // tokens_per_sample) if tokens_per_sample else _EXAMPLES_TO_SCORE


def vocab_size_of(
    settings: Settings, tokenizer: Tokenizer | None, corpora: Sequence[Corpus], gained: range
) -> int | None:
    """Return the embedding's rows. A pretrained one may lack its tokenizer's last ids, if the data does too."""
    asked = settings.model.vocab_size
    if tokenizer is not None and asked is not None and asked < tokenizer.vocab_size:
        if not settings.checkpoints.load_pretrained:
            raise InputError(
                f"--vocab-size {asked} is smaller than the {tokenizer.kind} tokenizer's {tokenizer.vocab_size}; "
                "leave it out, or name the right tokenizer"
            )
        if gained or isinstance(tokenizer, CharTokenizer):  # which has gained this run's characters
            return tokenizer.vocab_size
    if asked or tokenizer or not corpora:
        return asked or (tokenizer.vocab_size if tokenizer else None)
    if unread := [corpus.name for corpus in corpora if not corpus.is_scanned]:
        raise InputError(f"{unread[0]} is too large to scan for its largest id; give --tokenizer or --vocab-size")
    return max(corpus.largest_id() for corpus in corpora) + 1
