"""What an end-of-epoch callback, or a task's samples, can do with the model, over all ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, MicroBatch, ScoredTask, Task
from megatrain.data.batches import BatchSharder, in_global_order, to_device
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Collate
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.engine.contract import Inference
from megatrain.errors import InputError
from megatrain.models.generation import Sampler
from megatrain.tasks.writing import Prompt, Writer
from megatrain.utils import torch_private

_LABEL_KEYS = ["labels", "label", "y", "targets", "target"]


@dataclass(frozen=True)
class Context:
    """Scores and samples the model over all ranks. Every rank must make the same calls, and gets the same answers."""

    tokenizer: Tokenizer | None
    valid_data: Any
    test_data: Any
    sharder: BatchSharder
    _model: nn.Module
    _task: Task
    _engine: Inference

    @property
    def rank(self) -> int:
        return self.sharder.ranks.rank

    @property
    def device(self) -> torch.device:
        return self.sharder.ranks.device

    def loss(self, data: Any) -> float:
        """Return the task's loss over all of `data`."""
        return self.losses([self._batches(data)])[0]["loss"]

    def evaluate(self, data: Any) -> Evaluation:
        """Return the task's own scores on `data`. A user's task has its loss, that loss's terms and its metrics."""
        if isinstance(self._task, ScoredTask):
            return self._task.evaluate(self, data)
        return Evaluation(self.losses([self._batches(data)])[0])

    def predict(self, data: Any, step: Callable[[nn.Module, Batch], Any] | None = None) -> Any:
        """Return the model's outputs and the labels, or what `step` returns: each example once, in order."""
        if step is None:
            step = self._task.predict if isinstance(self._task, ScoredTask) else self._watch_forward_step
        own = []
        for batch in self._batches(data):
            output = self._engine.infer(step, to_device(batch, self.device))
            if batch.examples:
                own.append(torch_private.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), output))
        return torch_private.tree_map(_joined, *in_global_order(self.sharder.data_parallel_ranks.gather_on_host(own)))

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        seed: int = 0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        **template_keywords: Any,
    ) -> Any:
        """Return a text's continuation, the reply to a chat's messages, or a list of those for a list of prompts."""
        self.sharder.ranks.roll_call()
        if self.tokenizer is None:
            raise InputError("context.generate needs a tokenizer; pass one, or call your model itself")
        sampler = Sampler(temperature, top_k, top_p)
        writer = Writer(self._model, self.tokenizer, sampler, max_new_tokens, **template_keywords)
        items: Any = prompt if isinstance(prompt, str) else list(prompt)
        if isinstance(items, str) or (items and isinstance(items[0], Mapping)):
            return writer.write(items, seed).completion
        return [written.completion for written in writer.write_all(items, seed, self)]

    def losses(self, parts: Sequence[Iterable[MicroBatch]]) -> list[dict[str, float]]:
        """Return the loss, its terms and the metrics: first of all the parts together, and then of each."""
        return self._engine.evaluate([(to_device(batch, self.device) for batch in part) for part in parts])

    def batched_by(self, collate: Collate, size: int) -> "Context":
        return replace(self, sharder=replace(self.sharder, collate=collate, micro_batch_size=size))

    def on_any_rank(self, flag: bool) -> bool:
        return self.sharder.ranks.any(flag)

    def _batches(self, data: Any) -> Iterable[MicroBatch]:
        self.sharder.ranks.roll_call()
        return HeldOut.of(data, "the data to score").batches(self.sharder)

    def _watch_forward_step(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        """Run the task's loss, which alone knows how to call the model, and keep what the model returned."""
        outputs: list[Any] = []
        with model.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            self._task.phases(model)[0].losses(model, batch)
        labels = batch[-1] if isinstance(batch, Sequence) else None
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        if len(outputs) != 1 or labels is None:
            raise InputError(
                f"context.predict needs a forward step that calls the model once, and labels in one of {_LABEL_KEYS}; "
                "else pass it a function: context.predict(data, lambda model, batch: (outputs, labels))"
            )
        return getattr(outputs[0], "logits", outputs[0]), labels


def _joined(*parts: Any) -> Any:
    """Join the batches into one tensor or, if they were padded to different lengths, list one for each example."""
    if not all(isinstance(part, Tensor) and part.dim() for part in parts):
        raise InputError("context.predict joins tensors with one row for each example; return only those")
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return torch.cat(parts)
