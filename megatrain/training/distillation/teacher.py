"""The teacher: whether it suits the run, and its logits, a few rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.settings import Settings
from megatrain.contracts import Batch, Task
from megatrain.data.tokenizers.comparing import only_in_first
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.models.calling import has_fused_loss, layout_of
from megatrain.models.products import linear
from megatrain.parallel.mesh import Mesh
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.sft.task import SFTTask
from megatrain.training.replica import is_worth_dividing, load_replica
from megatrain.utils import hardware
from megatrain.utils.reading import print_note
from megatrain.utils.wording import counted

LogitsOfRows = Callable[[slice], Tensor]


def check_teacher(teacher: StoredModel, settings: Settings, task: Task, tokenizer: Tokenizer | None) -> None:
    if type(task) not in (LanguageModelling, SFTTask):
        raise InputError("--teacher is for a decoder that trains on the lm or sft task; remove it")
    flag = f"--teacher {settings.distillation.teacher}"
    sizes = teacher.settings
    if not (teacher.model_source.is_buildable and teacher.predicts_next_tokens):
        raise InputError(f"{flag} does not predict each next token; give a built-in language model, or a causal one")
    theirs = teacher.tokenizer()
    if tokenizer and theirs:
        has_every_id = tokenizer.vocab_size <= max(theirs.vocab_size, sizes["vocab_size"])
        difference = tokenizer.difference_from(theirs) or (None if has_every_id else "it has fewer tokens")
    else:
        difference = None if settings.model.vocab_size == sizes["vocab_size"] else "it has another number of tokens"
    if difference:
        raise InputError(
            f"{flag} has another tokenizer than this run, so its ids mean other text ({difference}); choose a teacher "
            "with the same one or, for a new model, leave out --tokenizer to take the teacher's"
        )
    if tokenizer and theirs and (new := only_in_first(tokenizer.pieces(), theirs.pieces())):
        print_note(
            f"the teacher has no token for {counted(len(new), 'token')} of this run, such as "
            f"{' '.join(map(repr, new[:6]))}, so it teaches little where the data holds them"
        )
    if settings.data.seq_length > (context := sizes["max_position_embeddings"]):
        raise InputError(f"{flag} reads {context} tokens, and this run {settings.data.seq_length}; lower --seq-length")
    keeps_apart = settings.data.reset_attention_mask or settings.data.reset_position_ids
    if keeps_apart and not teacher.model_source.keeps_documents_apart(teacher.model_settings):
        raise InputError(f"{flag} can't keep packed documents apart; remove --reset-attention-mask and its like")


def load_teacher(stored: StoredModel, settings: Settings, mesh: Mesh) -> nn.Module | None:
    """Load the teacher on the ranks that compute the loss. One with no fused loss runs unevenly, so is whole."""
    dtype = hardware.DTYPES[settings.engine.precision]
    is_divided = stored.model_source.has_fused_loss and is_worth_dividing(stored, dtype, mesh.replicas)
    with mesh.world.together():
        return load_replica(stored, dtype, mesh.replicas, is_divided) if mesh.is_last_stage else None


@torch.no_grad()
def read_batch(teacher: Any, batch: Batch) -> LogitsOfRows:
    """Run all of the teacher but its output layer. The rows are the batch's `picks`, or else all its tokens."""
    picks = batch.get("picks", slice(None))
    if not has_fused_loss(teacher):
        hidden = _around_output_layer(teacher, batch["tokens"], lambda x: x[:, :1])[0].flatten(0, 1)[picks]
        token = batch["tokens"][:1, :1]
        return lambda rows: _around_output_layer(teacher, token, lambda _: hidden[None, rows])[1][0]
    layout = layout_of(batch)
    hidden = teacher.hidden(batch["tokens"], layout.get("positions"), layout.get("documents"))
    hidden, weight = teacher.norm(hidden.flatten(0, 1)[picks]), teacher.head.weight
    return lambda rows: linear(hidden[rows], weight)


def _around_output_layer(model: Any, tokens: Tensor, substitute: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the input of a `transformers` model's output layer, and its logits for a `substitute` of that input.

    Calling the layer alone would miss what some models do after it, such as capping the logits.
    """
    seen = []

    def swap(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        seen.append(inputs[0])
        return (substitute(inputs[0]),)

    with model.get_output_embeddings().register_forward_pre_hook(swap):
        logits = model(tokens).logits
    return seen[0], logits
