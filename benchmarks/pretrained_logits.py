"""How far logits are from those of `transformers`, after importing a public model and again after exporting it.

python benchmarks/pretrained_logits.py [NAME ...]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import megatrain
from megatrain.commands.main import main

TEXT = "A checkpoint holds logical tensors, so that any number of ranks can load it. " * 8


@torch.no_grad()
def compare(name: str) -> None:
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    imported = megatrain.load_model(name)(tokens)
    with tempfile.TemporaryDirectory() as folder:
        if status := main(["export", "--load", name, "--output", folder]):
            sys.exit(status)
        again = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")["input_ids"]
        exported = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(again).logits
    print(f"{name}: imported {(imported - expected).abs().max():.1e}, exported {(exported - expected).abs().max():.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]:
        compare(name)
