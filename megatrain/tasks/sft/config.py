"""The flags of `--task sft`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.tasks.kind import TaskKind


@dataclass(frozen=True)
class SFTSettings:
    """Responses and chats, for sft"""

    generated_rows: int | None = option(None, "Rows of a file whose responses sft writes. Default: all.", least=0)
    max_new_tokens: int | None = option(
        None, "The longest response that sft writes. Default: the longest in the file.", least=1
    )
    cut_long_rows: bool = option(
        False, "Keep sft's rows that are too long, without the prompt's start and then without the response's end."
    )
    strip_messages: bool = option(False, "Drop the space around each message before the chat template sees it.")


TASK = TaskKind(
    "megatrain.tasks.sft.encoder_decoder:sft_task",
    SFTSettings,
    inherited_flags=("cut_long_rows", "strip_messages"),
    reads_sentence_lists=True,
    added_characters=" \n:UserAssistantSystem",
    architectures=("decoder", "encoder-decoder"),
)
