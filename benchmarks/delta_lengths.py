"""A delta block's time for each token, forward and backward, at several lengths.

    python benchmarks/delta_lengths.py [--lengths 1024 4096 16384] [--turns 5] [--eager] [--packed] [--attention]

Each length has a micro-batch of one row, and runs as many tokens in a turn. Ratios are taken within a turn. With
--attention it times that model's attention block instead.
"""

import argparse
import time

import torch
from contenders import CASES
from turns import DEVICE, PRECISION, spread

from megatrain.models.backbone import Block, Scope
from megatrain.models.compile import prepare_compiler, tune
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.masks import as_rule, mask_for
from megatrain.models.rotary import rotation_at
from megatrain.models.transformer import Transformer
from megatrain.utils import hardware

SETTINGS = CASES["qwen3.5"].settings.model
DOCUMENT = 300  # tokens, if the rows are packed


def block_of(layer: int, compiles: bool) -> Block:
    model, initial = Transformer(SETTINGS), InitialWeights(SETTINGS, seed=0)
    for name, parameter in model.named_parameters():
        parameter.data = initial.read(name, 0, parameter.numel()).view_as(parameter)
    tune(model.to(DEVICE, hardware.DTYPES[PRECISION]), compiles, on_gpu=DEVICE.type == "cuda")
    block = model.blocks[layer]
    assert isinstance(block, Block)
    return block


def seconds_for_a_token(block: Block, length: int, passes: int, flags: argparse.Namespace) -> float:
    x = torch.randn(1, length, SETTINGS.hidden_size).to(DEVICE, hardware.DTYPES[PRECISION]).requires_grad_()
    positions = torch.arange(length, device=DEVICE)[None]
    mask = mask_for(positions, 0, positions // DOCUMENT if flags.packed else None, None, None, as_rule)
    scope = Scope(rotation_at(positions, SETTINGS) if flags.attention else None, mask, (1, length))
    start = time.perf_counter()
    for _ in range(passes):
        gradients = torch.autograd.grad(block(x, scope, None), [x, *block.parameters()], x.detach())
    assert gradients[0][0, 0].isfinite().all()  # which also waits for a GPU
    return (time.perf_counter() - start) / (passes * length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--turns", type=int, default=5)
    for flag in ["--eager", "--packed", "--attention"]:
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    hardware.keep_freed_memory()
    prepare_compiler(host=0)
    block = block_of(SETTINGS.linear_attention_freq - 1 if flags.attention else 0, not flags.eager)
    for length in flags.lengths:
        seconds_for_a_token(block, length, 1, flags)
    turns = [
        [seconds_for_a_token(block, length, max(flags.lengths) // length, flags) for length in flags.lengths]
        for _ in range(flags.turns)
    ]
    print(f"{hardware.describe(DEVICE)}, {PRECISION}\n")
    print(f"| Length | Microseconds for a token | Over that at {flags.lengths[0]:,} |\n| --- | --- | --- |")
    for place, length in enumerate(flags.lengths):
        times, ratios = [1e6 * turn[place] for turn in turns], [turn[place] / turn[0] for turn in turns]
        print(f"| {length:,} | {spread(times, '.1f')} | {spread(ratios, '.2f')} |")


if __name__ == "__main__":
    main()
