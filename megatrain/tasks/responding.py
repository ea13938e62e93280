"""Supervised finetuning: learn the responses to prompts, or the assistant's turns in a chat."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from torch import Tensor, nn

from megatrain.config.settings import TableSettings
from megatrain.contracts import Batch, Evaluation, Evaluator, Phase
from megatrain.data.bins import Tokens, align_right, pack_labelled
from megatrain.data.dialogues import Dialogue, DialogueColumns, DialogueReader, with_instances
from megatrain.data.framing import Encoder, Frame
from megatrain.data.packing import NO_LABEL
from megatrain.data.tables import Table
from megatrain.errors import InputError
from megatrain.metrics.scores import TEXT_SCORES, text_scores
from megatrain.models.calling import logits_of
from megatrain.models.generation import complete_greedily
from megatrain.tasks.language_model import token_counts, token_losses
from megatrain.tasks.table_task import Example, TableTask, found_in


class Responding(TableTask):
    def __init__(self, first: Table, settings: TableSettings, frame: Frame) -> None:
        self.frame, self._settings, self._reader = frame, settings, DialogueReader(frame.tokenizer)
        self._columns = DialogueColumns.choose(with_instances(first), settings, needs_response=True)
        self.settled = {"text_columns": tuple(self._columns.prompts), "label_column": self._columns.response}
        self.score_names = ("loss", *(() if settings.generated_rows == 0 else TEXT_SCORES))
        if frame.length < 4:
            raise InputError(f"--seq-length {frame.length} has no room for a prompt and a response; raise it")

    def examples(self, table: Table, encode: Encoder, needs_label: bool) -> tuple[list[Example], list[str]]:
        table, examples = with_instances(table), []
        columns = self._columns.within(table, self._settings, needs_label)
        for row in table.rows:
            dialogue = self._reader.read(row, columns)
            if needs_label and not dialogue.is_answered:
                raise InputError(f"{row.place}: no message is the assistant's; mend or remove that row")
            examples.append(self._example(dialogue, encode, row.place))
        unused = [f"not used: {' and '.join(names)}" for names in [columns.unused(table)] if names]
        if not columns.is_chat:
            return examples, found_in(prompt=columns.prompts, response=columns.response) + unused
        style = (
            "the tokenizer's chat template" if self._reader.template else "'Role: text' lines, for lack of a template"
        )
        return examples, [*found_in(messages=columns.prompts), f"written in {style}", *unused]

    def collate(self, examples: list[Example]) -> Batch:
        if "sequences" not in examples[0]:
            return align_right(examples)[0]
        return pack_labelled([example["sequences"][0] for example in examples], self.frame.shares_rows)

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, token_counts, token_losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each token of the responses."""
        return logits_of(model, batch), batch["labels"]

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        is_answered = all(example["response"] is not None for example in data)
        scores = {"loss": context.loss(data)} if is_answered else {}
        if not (examples := list(data)[: self._settings.generated_rows]):
            return Evaluation(scores)
        written, wanted = self._write(context, examples), [example["response"] for example in examples]
        if not is_answered:
            return Evaluation({}, [{"prediction": text} for text in written])
        predictions = [{"prediction": text, "label": label} for text, label in zip(written, wanted, strict=True)]
        return Evaluation(scores | text_scores(written, wanted), predictions)

    def _example(self, dialogue: Dialogue, encode: Encoder, place: str) -> Example:
        tokenizer, markers, length = encode.tokenizer, self.frame.markers, self.frame.length
        closing = encode(dialogue.closing) if dialogue.closing else [id for id in [tokenizer.eod] if id is not None]
        ids = [] if dialogue.is_templated else list(tokenizer.opening)
        learned: list[int] = []
        for given, response in dialogue.turns:
            ids += encode(given) or [tokenizer.eod or 0]
            prompt = list(ids)
            ids += encode(response, given) + closing
            learned += range(len(prompt), len(ids))
        answer = ids[len(prompt) : len(ids) - len(closing)]
        if markers:  # a GLM has one blank to fill, and its own mark of the end
            closing = [markers.end]
            ids, learned = prompt + answer + closing, list(range(len(prompt), len(prompt) + len(answer) + 1))
        if not learned:
            raise InputError(f"{place}: the response is empty; mend or remove that row")

        # The prompt loses its start, but is sure of half the room. Then the rest loses its end.
        encode.cut_rows += len(ids) > length
        first = max(0, min(len(ids) - length, learned[0] - length // 2))
        tokens, labels = np.array(ids, np.int64), np.full(len(ids), NO_LABEL)
        labels[learned] = tokens[learned]
        sequence: Tokens = {"tokens": tokens[first:][:length][:-1], "labels": labels[first:][1:length]}
        if markers:
            sequence = self.frame.filler(prompt[first:], ids[len(prompt) : first + length])
        return {
            "sequences": [sequence],
            "prompt": prompt,
            "response": response.strip() if dialogue.is_answered else None,
            "size": len(answer),
            "stop": closing[-1:],
        }

    def _write(self, context: Evaluator, examples: list[Example]) -> list[str]:
        """Each row's last response, greedily. A prompt is sure of half of --seq-length, and a response of the rest."""
        frame, tokenizer = self.frame, self.frame.tokenizer
        longest = max(example["size"] + 1 if example["response"] is not None else frame.length for example in examples)
        shortest_room = frame.length - min(frame.length // 2, max(len(example["prompt"]) for example in examples))
        most = min(self._settings.max_new_tokens or longest, shortest_room)
        prompts = [example["prompt"][most - frame.length :] for example in examples]
        stops = list({id for example in examples for id in [*example["stop"], tokenizer.eod] if id is not None})

        def step(model: nn.Module, batch: Batch) -> Tensor:
            return complete_greedily(model, batch, most, stops, tokenizer.vocab_size, context.on_any_rank)

        rows = context.predict([frame.prompt(prompt) for prompt in prompts], step).tolist()
        answers = (list(takewhile(lambda id: id not in stops, row)) for row in rows)
        return [tokenizer.decode_after(prompt, new).strip() for prompt, new in zip(prompts, answers, strict=True)]
