"""How evenly each kind of balancing loads 16 experts, of which a token takes 4, after 300 iterations.

python benchmarks/expert_load.py input.txt [--kinds global_aux_loss bias aux_loss none]
"""

import argparse
import contextlib
import io
from typing import Any

import torch

import megatrain

RUN: dict[str, Any] = {"preset": "llama-tiny", "num_layers": 2, "tokenizer": "char", "split": "90,10,0"}
RUN |= {"num_experts": 16, "topk": 4, "moe_ffn_hidden_size": 64, "global_batch_size": 16, "train_iters": 300}
KINDS: dict[str, dict[str, Any]] = {
    "global_aux_loss": {},
    "bias": {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    "bias, softmax": {"moe_router_enable_expert_bias": True},
    "aux_loss": {"moe_router_load_balancing_type": "aux_loss"},
    "none": {"moe_router_load_balancing_type": "none"},
}


class LastLoad(megatrain.Callback):
    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        chosen = torch.tensor(result.experts.chosen)
        self.of_even = chosen / chosen.mean(1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    flags = parser.parse_args()
    print("| Balancing | Least load, of an even share | Most | Validation loss |\n" + "| --- " * 4 + "|")
    for kind in flags.kinds:
        last = LastLoad()
        with contextlib.redirect_stdout(io.StringIO()):
            scores = megatrain.pretrain(data_path=flags.text, callbacks=[last], **RUN | KINDS[kind]).best_scores
        assert scores is not None
        print(f"| {kind} | {last.of_even.min():.2f} | {last.of_even.max():.2f} | {scores['loss']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
