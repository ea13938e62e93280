"""The perplexity of a text file by a plain `transformers` loop, to set beside `megatrain evaluate --task perplexity`.

python benchmarks/sliding_perplexity.py MODEL FILE WINDOW STRIDE
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def perplexity(name: str, file: str, window: int, stride: int) -> tuple[float, int]:
    """With the number of tokens scored. Each is scored in the first window that holds it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(Path(file).read_text(), verbose=False)["input_ids"])
    total, count, done = 0.0, 0, 1
    for begin in range(0, len(ids), stride):
        end, first = min(begin + window, len(ids)), max(done, begin + 1)
        if first < end:
            logits = model(ids[None, begin:end]).logits[0, first - begin - 1 : -1]
            total += F.cross_entropy(logits, ids[first:end], reduction="sum").item()
            count, done = count + end - first, end
    return math.exp(total / count), count


if __name__ == "__main__":
    value, tokens = perplexity(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    print(f"perplexity {value:.4f} over {tokens:,} tokens")
