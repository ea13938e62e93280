"""A rank's activations by CUDA's allocator: with sequence parallelism and without, and as a context grows.

    python -m tests.cuda --hollow python benchmarks/cuda_activations.py

They are taken as the most memory in use, less what stays between iterations. So they include the gradients and the
weights that a pass holds for a moment.
"""

import os

import torch
from cuda_plan import rehearsed

# Its first stage has eight passes under way, however many more follow.
SEVENTY = (
    "--config recipes/llama-70b.yaml --ranks 512 --global-batch-size 64 --tensor-model-parallel-size 8 "
    "--pipeline-model-parallel-size 8 --zero-stage 1"
)
LONG = (
    "--config recipes/llama-8b-128k.yaml --ranks 64 --global-batch-size {} --context-parallel-size {} --seq-length {}"
)
RUNS = {
    "70B, tensor 8 x pipeline 8": [f"{SEVENTY} --no-sequence-parallel", f"{SEVENTY} --sequence-parallel"],
    "8B, 16,384 tokens on each rank": [LONG.format(64 // ranks, ranks, 16_384 * ranks) for ranks in (8, 16)],
    "8B, 4,096 tokens on each rank": [LONG.format(64 // ranks, ranks, 4096 * ranks) for ranks in (8, 32, 64)],
}


def main() -> None:
    if not torch.cuda.is_available() or os.environ.get("NULL_CUDA_HOLLOW") == "0":
        raise SystemExit("run it on a card, or under `python -m tests.cuda --hollow`")
    print(f"| Model | With | Activations, GiB | Of the first | Reserved, GiB | Graph breaks |\n{'| --- ' * 6}|")
    for name, runs in RUNS.items():
        first = 0
        for flags in runs:
            measured = rehearsed(f"{flags} --compile", rank=0)
            first = first or measured.passing
            own = " ".join(flags.split()[-4 if "context" in flags else -1 :])
            activations = f"{measured.passing / 2**30:.2f} | {measured.passing / first:.3f}"
            print(f"| {name} | `{own}` | {activations} | {measured.reserved / 2**30:.2f} | {measured.graph_breaks} |")


if __name__ == "__main__":
    main()
