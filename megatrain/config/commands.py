"""The commands, and the sections of settings that each takes."""

from dataclasses import dataclass

from megatrain.config.settings import SECTIONS, TableSettings, TextSettings, TokenizerSettings
from megatrain.config.tools import (
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    PreprocessSettings,
    TrainTokenizerSettings,
)


@dataclass(frozen=True)
class Command:
    summary: str
    sections: tuple[type, ...]


COMMANDS = {
    "pretrain": Command("Train a model for a number of iterations, or resume its run.", SECTIONS),
    "finetune": Command("Train a model for a number of epochs, and keep the best.", SECTIONS),
    "evaluate": Command("Score a model on a file.", (EvaluateSettings, TableSettings, TokenizerSettings, TextSettings)),
    "generate": Command("Continue a prompt, or fill its blanks.", (GenerateSettings, TokenizerSettings)),
    "export": Command("Write a folder that transformers loads.", (ExportSettings, TokenizerSettings)),
    "train-tokenizer": Command("Train a SentencePiece tokenizer.", (TrainTokenizerSettings, TextSettings)),
    "preprocess": Command(
        "Tokenise text into Megatron's .bin and .idx files.", (PreprocessSettings, TokenizerSettings, TextSettings)
    ),
}
