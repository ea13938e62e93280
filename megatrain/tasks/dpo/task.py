"""The examples, the loss and the scores of `dpo`."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, Evaluator, Loss, Metric, Phase
from megatrain.data.chats.serialised import with_chats
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.collate import Tokens, pack_labelled
from megatrain.data.disk_list import DiskList, Selection
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.calling import log_probabilities
from megatrain.models.foreign import remove_dropout
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.dpo.config import DPOSettings
from megatrain.tasks.dpo.pairs import PairColumns, PairReader
from megatrain.tasks.table_task import ComparingTask, Example, RowReader, Rows, TooLong, found_in, not_used


class DPOTask(ComparingTask):
    """A reply's reward is beta times its log-probability, less that under the reference model.

    A held-out pair whose replies begin alike has that `start` as a pair of its own, since only predictions need it.
    """

    score_names = ("loss", "reward_accuracy", "reward_margin")

    def __init__(self, inputs: TaskInputs) -> None:
        if inputs.frame.markers:
            raise InputError("dpo is for a model that predicts each next token, and not for a GLM; use --task sft")
        self.frame = inputs.frame
        self.reference = {}
        self._asked = inputs.columns
        self._settings: DPOSettings = inputs.settings
        self._first, self._parsed = inputs.table, with_chats(inputs.table)
        self._training = self._parsed if inputs.is_for_training else None
        own = self._columns_of(self._parsed)
        self.settled = {"text_columns": tuple(own.prompts), "label_column": own.chosen, "rejected_column": own.rejected}

    def read(self, table: Table, needs_label: bool, is_learnt: bool = False) -> Rows:
        return super().read(self._parsed if table is self._first else with_chats(table), needs_label, is_learnt)

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        columns = self._columns_of(table)
        pairs = PairReader(columns, self.frame)

        def read_row(row: Row, encode: Encoder) -> Example:
            sequences, start = pairs.read(row, encode)
            encode.needed = 1 + max(len(sequence["tokens"]) for sequence in sequences)
            if encode.needed > self.frame.length:
                raise TooLong(f"longer than {self.frame.length:,} tokens")
            if start and table is not self._training:
                return _keyed(sequences) | {"start": _keyed([start, start])}
            return _keyed(sequences)

        style = [f"written in {Transcriber(self.frame.tokenizer).chat_style}"] if columns.is_chat else []
        facts = found_in(prompt=columns.prompts, chosen=columns.chosen, rejected=columns.rejected)
        return read_row, [*facts, *style, *not_used(table, columns.used)]

    def collate(self, examples: list[Example]) -> Batch:
        reference = torch.tensor([self.reference[example["key"]] for example in examples], dtype=torch.float32)
        return self._inputs(examples) | {"reference": reference}

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        remove_dropout(model)
        return [Phase("model", model, lambda batch: {"lm": len(batch["reference"])}, self._losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the rewards (B, 2) of the replies from where they part, and the better one's place, which is 0."""
        rewards = self._settings.dpo_beta * (_reply_scores(model, batch) - batch["reference"])
        return rewards, torch.zeros_like(rewards[:, 0], dtype=torch.int64)

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        rewards = context.predict(data)[0].double()
        margins = rewards[:, 0] - rewards[:, 1]
        means = [each.mean().item() for each in (-F.logsigmoid(margins), (margins > 0).double(), margins)]
        predictions = [
            {"reward_margin": round(one - other, 6)}
            if start is None
            else {"chosen_reward": round(start + one, 6), "rejected_reward": round(start + other, 6)}
            for (one, other), start in zip(rewards.tolist(), self._rewards_of_starts(context, data), strict=True)
        ]
        return Evaluation(dict(zip(self.score_names, means, strict=True)), predictions)

    def without_reference(self, examples: Iterable[Example]) -> Any:
        new = DiskList(each for each in examples if each["key"] not in self.reference)
        places = {(each["key"], each.get("start", {}).get("key")): place for place, each in enumerate(new)}
        return Selection(new, list(places.values()))

    def add_reference(self, examples: Sequence[Example], context: Evaluator, batch_size: int) -> None:
        starts = DiskList(each["start"] for each in examples if "start" in each)
        for pairs in filter(None, [examples, starts]):
            scores = context.batched_by(self._inputs, batch_size).predict(pairs, _reply_scores)
            self.reference |= {each["key"]: own for each, own in zip(pairs, scores.tolist(), strict=True)}

    def _rewards_of_starts(self, context: Evaluator, data: Sequence[Example]) -> list[float | None]:
        """Return the reward of what both replies begin with, or None if a run's stored reference scores lack it."""
        keys = [each.get("start", {}).get("key") for each in data]
        known = [place for place, key in enumerate(keys) if key in self.reference]
        starts = DiskList(data[place]["start"] for place in known)
        rewards = dict(zip(known, context.predict(starts)[0][:, 0].tolist(), strict=True)) if known else {}
        return [0.0 if key is None else rewards.get(place) for place, key in enumerate(keys)]

    def _columns_of(self, table: Table) -> PairColumns:
        return PairColumns.choose(
            table, self._asked.text_columns, self._asked.label_column, self._settings.rejected_column
        )

    def _inputs(self, examples: list[Example]) -> Batch:
        sequences = [sequence for example in examples for sequence in example["sequences"]]
        sizes = np.array([(sequence["labels"] != NO_LABEL).sum() for sequence in sequences]).reshape(-1, 2, 1)
        filled = torch.from_numpy(np.arange(sizes.max()) < sizes)
        return pack_labelled(sequences, self.frame.packing) | {"filled": filled}

    def _losses(self, model: nn.Module, batch: Batch) -> dict[str, Loss | Metric]:
        rewards, _ = self.predict(model, batch)
        margins = rewards[:, 0] - rewards[:, 1]
        return {
            "lm": Loss(-F.logsigmoid(margins).sum(), len(margins)),
            "reward_accuracy": Metric((margins > 0).sum(), len(margins)),
            "reward_margin": Metric(margins.sum(), len(margins)),
        }


def _keyed(sequences: list[Tokens]) -> Example:
    content = b"|".join(values.astype("<i8").tobytes() for each in sequences for values in each.values())
    return {"sequences": sequences, "key": int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)}


def _reply_scores(model: nn.Module, batch: Batch) -> Tensor:
    """Return the log-probabilities (B, 2) of the chosen and the rejected replies."""
    each = log_probabilities(model, batch)
    return each.new_zeros(batch["filled"].shape).masked_scatter(batch["filled"], each).sum(-1)
