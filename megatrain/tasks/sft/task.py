"""The examples, the loss and the text scores of `sft`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatrain.contracts import Batch, Evaluation, Evaluator
from megatrain.data.chats.dialogues import DialogueColumns, as_dialogues, is_to_learn, read_chat
from megatrain.data.chats.template import Reply
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.collate import Tokens, align_right, pack_labelled
from megatrain.data.disk_list import Selection
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.generation import Completion
from megatrain.monitor.scores import TEXT_SCORES, text_scores
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.sft.config import SFTSettings
from megatrain.tasks.table_task import Example, LeftOut, RowReader, Rows, TableTask, TooLong, found_in, not_used
from megatrain.tasks.writing import PROMPTS_IN_A_BATCH

_ROOM_TO_WRITE = 256  # tokens, after a prompt whose response is not known


class SFTTask(TableTask, LanguageModelling):
    """Learns the responses with the loss of `lm`, and is also scored on those that it writes."""

    def __init__(self, inputs: TaskInputs) -> None:
        self.frame = frame = inputs.frame
        self._asked_columns = inputs.columns
        self._settings: SFTSettings = inputs.settings
        self._transcriber = Transcriber(frame.tokenizer, self._settings.strip_messages)
        self._first, self._dialogues = inputs.table, as_dialogues(inputs.table)
        self._columns = DialogueColumns.choose(self._dialogues, inputs.columns, inputs.is_for_training)
        self.settled = {"text_columns": tuple(self._columns.prompts), "label_column": self._columns.response}
        self.score_names = ("loss", *(() if self._settings.generated_rows == 0 else TEXT_SCORES))
        if frame.length < 4:
            raise InputError(f"--seq-length {frame.length} has no room for a prompt and a response; raise it")

    def read(self, table: Table, needs_label: bool, is_learnt: bool = False) -> Rows:
        rows = super().read(self._dialogues if table is self._first else as_dialogues(table), needs_label, is_learnt)
        longest_prompt = max(len(example["prompt"]) for example in rows)
        room = self._settings.max_new_tokens or (_ROOM_TO_WRITE if rows[0]["response"] is None else 0)
        return replace(rows, needed=max(rows.needed, longest_prompt + room))

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        columns = self._columns.within(table, self._asked_columns, needs_label)
        marks = columns.marks(table)
        is_answered = bool(columns.response)
        facts = found_in(prompt=columns.prompts, response=columns.response)
        if columns.is_chat:
            is_answered = needs_label or _are_answered(table, columns)
            facts = [*found_in(messages=columns.prompts), f"written in {self._transcriber.chat_style}"]
        facts += not_used(table, columns.used(table))

        def read_row(row: Row, encode: Encoder) -> Example:
            if not is_answered:
                return self._unanswered(row, columns, encode)
            if not is_to_learn(row, marks):
                raise LeftOut("marked not to be learnt")
            return self._answered(row, columns, encode)

        return read_row, facts

    def collate(self, examples: list[Example]) -> Batch:
        return pack_labelled([example["sequences"][0] for example in examples], self.frame.packing)

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        is_answered = all(example["response"] is not None for example in data)
        scores = {"loss": context.loss(data)} if is_answered else {}
        if not (examples := Selection(data, range(len(data))[: self._settings.generated_rows])):
            return Evaluation(scores)
        written = self._write(context, examples)
        wanted = [example["response"] for example in examples]
        if not is_answered:
            return Evaluation({}, [{"prediction": text} for text in written])
        predictions = [{"prediction": text, "label": label} for text, label in zip(written, wanted, strict=True)]
        return Evaluation(scores | text_scores(written, wanted), predictions)

    def _answered(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Example:
        transcript = self._transcriber.transcript(row, columns, encode)
        if not (replies := [reply for reply in transcript.replies if reply.is_learnt]):
            raise LeftOut("marked not to be learnt")
        last = replies[-1]
        ids = transcript.tokens[: last.end]
        if markers := self.frame.markers:  # a GLM has one blank to fill, and its own mark of the end
            ids = [*ids[: last.stop], markers.end]
            replies = [replace(last, end=len(ids))]
        if all(reply.end <= max(1, reply.start) for reply in replies):
            raise InputError(f"{row.place}: the response is empty; mend or remove that row")
        self._check_fits(len(ids), encode)
        prompt = ids[: last.start]
        size = last.stop - last.start
        response = self._transcriber.answer_in(last.text)
        return {"sequences": [self._sequence(ids, replies)], "prompt": prompt, "response": response, "size": size}

    def _unanswered(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Example:
        prompt = self._transcriber.prompt(row, columns, encode)
        self._check_fits(len(prompt) + 1, encode)
        return {"sequences": [self.frame.prompt(prompt[1 - self.frame.length :])], "prompt": prompt, "response": None}

    def _check_fits(self, size: int, encode: Encoder) -> None:
        encode.needed = size
        if size > self.frame.length and not self._settings.cut_long_rows:
            raise TooLong(f"longer than {self.frame.length:,} tokens")

    def _sequence(self, ids: list[int], replies: Sequence[Reply]) -> Tokens:
        """Label the replies. A row that is cut loses its prompt's start, down to half the length, and then its end."""
        length = self.frame.length
        first = max(0, min(len(ids) - length, replies[0].start - length // 2))
        if self.frame.markers:
            return self.frame.filler(ids[first : replies[0].start], ids[replies[0].start : first + length])
        tokens = np.array(ids, np.int64)
        labels = np.full(len(ids), NO_LABEL)
        for reply in replies:
            labels[reply.start : reply.end] = tokens[reply.start : reply.end]
        return {"tokens": tokens[first:][:length][:-1], "labels": labels[first:][1:length]}

    def _write(self, context: Evaluator, examples: Sequence[Example]) -> list[str]:
        """Write each row's last response greedily, in the room that its whole prompt leaves."""
        frame = self.frame
        prompts = [example["prompt"] for example in examples]
        if all(example["response"] is not None for example in examples):
            longest = max(example["size"] for example in examples) + 1
        else:
            longest = max(frame.length - max(map(len, prompts)), _ROOM_TO_WRITE)
        most = self._settings.max_new_tokens or longest
        prompts, rooms = self._with_room(prompts, most)
        by_room = defaultdict(list)
        for number in sorted(range(len(prompts)), key=lambda number: -len(prompts[number])):
            by_room[rooms[number]].append(number)

        stops = [frame.markers.end, *frame.tokenizer.stops] if frame.markers else self._transcriber.stops
        batched = context.batched_by(lambda sequences: align_right(sequences)[0], PROMPTS_IN_A_BATCH)
        written = {}
        for room, numbers in by_room.items():
            completion = Completion(room, stops, frame.tokenizer.vocab_size, context.on_any_rank)
            rows = batched.predict([frame.prompt(prompts[number]) for number in numbers], completion).tolist()
            for number, row in zip(numbers, rows, strict=True):
                text = frame.tokenizer.decode_after(prompts[number], [id for id in row if id >= 0])
                written[number] = self._transcriber.answer_in(text)
        return [written[number] for number in range(len(prompts))]

    def _with_room(self, prompts: list[list[int]], most: int) -> tuple[list[list[int]], list[int]]:
        """Return the prompts as the model reads them, and how many tokens it may write after each."""
        length = self.frame.length
        if self._settings.cut_long_rows:
            prompts = [prompt[-max(length - most, length // 2) :] for prompt in prompts]
        return prompts, [min(most, length - len(prompt)) for prompt in prompts]


def _are_answered(table: Table, columns: DialogueColumns) -> bool:
    """Return whether the chats end with replies to score, and not with questions to answer."""
    questions = [row.place for row in table.rows if not read_chat(row, columns)[-1].is_reply]
    if 0 < len(questions) < len(table.rows):
        raise InputError(
            f"{questions[0]}: this chat ends with a question to answer, and others with a reply to score; "
            "remove its last message, or put such chats in a file of their own"
        )
    return not questions
