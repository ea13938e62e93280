"""`sft` for models like T5."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Loss, Phase
from megatrain.data.chats.dialogues import DialogueColumns, read_prompt, read_text
from megatrain.data.chats.messages import Message
from megatrain.data.chats.transcripts import as_one_text, chat_of, note_plain
from megatrain.data.collate import for_an_encoder, padded
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.foreign import call_encoder
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.sft.task import SFTTask
from megatrain.tasks.table_task import Example, LeftOut


class EncoderDecoderSFT(SFTTask):
    """The encoder reads the prompt, and the decoder learns the response. Each may be as long as `--seq-length`.

    Of a chat it learns the last reply.
    """

    def collate(self, examples: list[Example]) -> Batch:
        prompts, responses = zip(*(example["sequences"] for example in examples), strict=True)
        return {"inputs": for_an_encoder(prompts), "labels": padded(responses, "labels", NO_LABEL)}

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, lambda batch: {"lm": int((batch["labels"] != NO_LABEL).sum())}, self._losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        shifting: Any = model
        shifted = shifting.prepare_decoder_input_ids_from_labels(labels)
        return call_encoder(model, batch["inputs"], decoder_input_ids=shifted), labels

    def _losses(self, model: nn.Module, batch: Batch) -> dict[str, Loss]:
        logits, labels = self.predict(model, batch)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"lm": Loss(total, (labels != NO_LABEL).sum())}

    def _answered(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Example:
        if columns.is_chat:
            *earlier, last = _plain_chat(row, columns, encode)
            if not last.is_learnt or last.has_calls:
                raise LeftOut("marked not to be learnt, or with no text in a last reply")
            prompt, response = as_one_text(earlier, row), last.fields["content"].strip()
        else:
            prompt, response = read_prompt(row, columns).rstrip("\n"), read_text(row, columns.response or "")
        if not response:
            raise InputError(f"{row.place}: the response is empty; mend or remove that row")
        source = encode.framed([prompt], "message" if columns.is_chat else "input")
        target = encode.framed([response], "response")["tokens"]
        self._check_fits(encode.needed, encode)
        sequences = [source, {"tokens": target, "labels": target}]
        return {"sequences": sequences, "prompt": source["tokens"].tolist(), "response": response, "size": len(target)}

    def _unanswered(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Example:
        if columns.is_chat:
            source = encode.framed([as_one_text(_plain_chat(row, columns, encode), row)], "message")
        else:
            source = encode.framed([read_prompt(row, columns).rstrip("\n")], "input")
        self._check_fits(encode.needed, encode)
        return {"sequences": [source], "prompt": source["tokens"].tolist(), "response": None}

    def _with_room(self, prompts: list[list[int]], most: int) -> tuple[list[list[int]], list[int]]:
        return prompts, [most] * len(prompts)


def _plain_chat(row: Row, columns: DialogueColumns, encode: Encoder) -> list[Message]:
    chat = chat_of(row, columns, encode)
    note_plain(chat, row, encode)
    return chat


def sft_task(inputs: TaskInputs) -> SFTTask:
    return (SFTTask if inputs.frame.architecture == "decoder" else EncoderDecoderSFT)(inputs)
