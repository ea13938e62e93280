"""Pretrains a small GLM, checks that it reads the text to the right of a blank, and finetunes it by cloze.

python benchmarks/glm_quality.py PRETRAINING.txt HELD_OUT.txt SST2_FOLDER OUTPUT_FOLDER
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch

import megatrain
from megatrain.commands.main import main
from megatrain.config.glm_markers import markers_of
from megatrain.data.collate import Tokens, pack_labelled
from megatrain.data.text.infilling import blank_out
from megatrain.data.tokenizers.kinds import SentencePieceTokenizer
from megatrain.models.transformer import Transformer

LENGTH, BLANKS = 64, 2000


@torch.no_grad()
def blank_losses(model: Transformer, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """The loss for a token of each blank, with its own right-hand text and with that of another passage."""
    chance, markers = random.Random(0), markers_of(model.settings)
    assert markers is not None
    losses: dict[str, list[float]] = {"own": [], "swapped": []}
    for _ in range(BLANKS):
        own, other = (tokens[start : start + LENGTH] for start in chance.sample(range(len(tokens) - LENGTH), 2))
        start = chance.randrange(16, 40)
        stop = start + chance.randint(1, 4)
        for name, text in [("own", own), ("swapped", np.concatenate([own[:stop], other[stop:]]))]:
            sequence: Tokens = blank_out(text, [(start, stop)], markers.short, markers)
            losses[name].append(model(**pack_labelled([sequence])).item() / (stop - start + 1))
    return {name: np.array(values) for name, values in losses.items()}


def measure(text: Path, held_out: Path, sst2: Path, output: Path) -> None:
    pieces = output / "pieces.model"
    if status := main(["train-tokenizer", "--input", str(text), "--vocab-size", "4000", "--output", str(pieces)]):
        sys.exit(status)
    megatrain.pretrain(
        preset="glm-tiny",
        data_path=text,
        split="97,3",
        tokenizer=pieces,
        bert_prob=0.9,
        train_iters=3000,
        compile=False,
        save=output / "glm",
        micro_batch_size=32,
    )
    model = megatrain.load_model(output / "glm")
    assert isinstance(model, Transformer)
    losses = blank_losses(model, SentencePieceTokenizer(pieces.read_bytes()).encode(held_out.read_text()))
    result = megatrain.finetune(
        load_pretrained=output / "glm",
        task="classify",
        pattern="{text} It was [MASK] .",
        label_words=["0=bad", "1=good"],
        train_data=sst2 / "train.tsv",
        valid_data=sst2 / "dev.tsv",
        lr=1e-3,
        epochs=4,
        save=output / "cloze",
        micro_batch_size=32,
    )
    gap = losses["swapped"] - losses["own"]
    print(
        f"loss in {BLANKS} blanks: {losses['own'].mean():.3f}; right-hand text swapped: {losses['swapped'].mean():.3f}"
    )
    print(f"the difference is {gap.mean():.3f}, with a standard error of {gap.std() / BLANKS**0.5:.3f}")
    print(f"cloze on dev: {result.best_scores}")


if __name__ == "__main__":
    measure(*map(Path, sys.argv[1:5]))
