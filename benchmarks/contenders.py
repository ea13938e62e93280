"""The trainers that the speed benchmarks race, each as a function that takes its steps in turns.

All get the same model, batch, threads and clipping, AdamW, and no dropout.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers.environments import command_of
from peers.turn import end_turn
from turns import DEVICE, PRECISION, TakeTurns

from megatrain.config.keywords import read_keywords
from megatrain.config.resolve import OPTIONS, gather, resolve
from megatrain.config.settings import Settings
from megatrain.convert.families.registry import targets_for
from megatrain.models.transformer import flops_per_token
from megatrain.utils import hardware
from megatrain.utils.torchao_import import hiding_torchao

RATE, DECAY, CLIP = 1e-4, 0.1, 1.0
TORCHTITANS_MODELS = {"llama3-1b": "1B", "llama3-8b": "8B"}
PEAK_SIZE = 8192 if DEVICE.type == "cuda" else 4096
PEAK_PRODUCTS = 100 if DEVICE.type == "cuda" else 2


@dataclass(frozen=True)
class Case:
    preset: str
    vocabulary: int
    batch: int  # of each rank
    ranks: int = 1

    @property
    def keywords(self) -> dict[str, Any]:
        sizes = {"micro_batch_size": self.batch, "global_batch_size": self.batch * self.ranks}
        return {"preset": self.preset, "vocab_size": self.vocabulary, **sizes}

    @property
    def settings(self) -> Settings:
        return resolve(gather(read_keywords(self.keywords, OPTIONS, str)), ranks=self.ranks)

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.settings.data.seq_length

    @property
    def flops_per_step(self) -> int:
        return self.tokens_per_step * flops_per_token(self.settings.model, self.settings.data.seq_length)

    def tokens(self, steps: int) -> np.ndarray:
        shape = (2 * steps * self.batch * self.ranks, self.settings.data.seq_length)
        return np.random.default_rng(0).integers(self.vocabulary, size=shape)

    @property
    def transformers_config(self) -> dict[str, Any]:
        return next(targets_for(self.settings.model)).config | {"use_cache": False}


_SCALE = 4 if DEVICE.type == "cuda" else 1  # a GPU is idle between the kernels of a small batch
CASES = {
    "gpt-30m": Case("gpt-30m", 50_304, 8 * _SCALE),
    "gpt2": Case("gpt2", 50_257, 16 if DEVICE.type == "cuda" else 2),
    "llama-100m": Case("llama-100m", 32_000, 2 * _SCALE),
    "gpt-1.3b": Case("gpt-1.3b", 50_257, 2 * _SCALE),
    "llama3-1b": Case("llama3-1b", 128_256, 1),
    "qwen3-moe": Case("qwen3-moe-136m", 32_000, 4 * _SCALE),
    "qwen3.5": Case("qwen3.5-50m", 32_000, 2 * _SCALE),
    "qwen3-next": Case("qwen3-next-140m", 32_000, 2 * _SCALE),
    "tiny": Case("tiny", 512, 8),
}


def run_megatrain(case: Case, steps: int, folder: Path, zero_stage: int = 2, **changes: Any) -> None:
    """With the defaults for a run of real length, stopped early. It logs at every step."""
    import megatrain
    from megatrain.data.text.indexed import IndexedWriter

    with IndexedWriter(folder / "tokens", np.int32) as writer:
        writer.add_document(case.tokens(steps).ravel())
    usual: dict[str, Any] = {
        "deepspeed_config": Path(__file__).parent.parent / "ds_configs" / f"zero{zero_stage}.json",
        "data_path": folder / "tokens",
        "split": "1",
        "precision": PRECISION,
        "lr": RATE,
        "weight_decay": DECAY,
        "clip_grad": CLIP,
        "train_iters": 1_000_000,
        "exit_interval": steps,
        "log_interval": 1,
        "tensorboard_dir": folder / "tensorboard",
        "callbacks": [TakeTurns()],
    }
    megatrain.pretrain(**case.keywords | usual | changes)


def trainer_command(
    case: Case,
    steps: int,
    precision: str = PRECISION,
    compiles: bool = False,
    experts: str | None = None,
    liger: bool = False,
) -> list[str]:
    """`experts` names one of its kernels for a mixture, whose balancing loss is on as ours is."""
    config = case.transformers_config | ({"output_router_logits": True} if case.settings.model.expert_layers else {})
    job = _job(case, steps) | {"precision": precision, "compiles": compiles, "experts": experts, "liger": liger}
    return command_of("trainer", "liger" if liger else None, config=config, **job)


def torchtitan_command(case: Case, steps: int, cuda_graphs: bool = True) -> list[str]:
    if case.preset not in TORCHTITANS_MODELS or DEVICE.type != "cuda":
        sys.exit("torchtitan needs a GPU, and has only its own models; race it with --models llama3-1b")
    model = {"flavor": TORCHTITANS_MODELS[case.preset], "vocabulary": case.vocabulary}
    return command_of("torchtitan", "torchtitan", cuda_graphs=cuda_graphs, **model, **_job(case, steps))


def _job(case: Case, steps: int) -> dict[str, Any]:
    sizes = {"batch": case.batch, "ranks": case.ranks, "length": case.settings.data.seq_length, "steps": steps}
    return sizes | {"rate": RATE, "decay": DECAY, "clip": CLIP, "precision": PRECISION}


@hiding_torchao()  # an extra of ours, which `transformers` would take the time to import
def run_plain_loop(case: Case, steps: int, folder: Path, end_step: Callable[[], None] = end_turn) -> None:
    """The model and its loss compiled whole, under autocast, with torch's fused AdamW."""
    import transformers

    config = transformers.AutoConfig.for_model(**case.transformers_config)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    @torch.compile
    def loss_of(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=PRECISION == "bf16"):
            return torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())

    for tokens in torch.from_numpy(case.tokens(steps)).to(DEVICE).split(case.batch)[:steps]:
        loss_of(tokens, tokens.roll(-1, 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def litgpt_command(case: Case, steps: int) -> list[str]:
    """litgpt has no learned positions, so its GPT rotates a quarter of each head, as its GPT-NeoX does."""
    model = case.settings.model
    config: dict[str, Any] = {
        "block_size": case.settings.data.seq_length,
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_query_groups": model.num_key_value_heads,
        "intermediate_size": model.ffn_hidden_size,
        "vocab_size": case.vocabulary,
        "padding_multiple": 64,
        "parallel_residual": False,
        "bias": not model.disable_bias_linear,
    }
    if model.swiglu:
        config |= {"mlp_class_name": "LLaMAMLP", "norm_class_name": "RMSNorm", "rotary_percentage": 1.0}
    tied = not model.untie_embeddings_and_output_weights
    return command_of("litgpt", "litgpt", config=config, tied=tied, **_job(case, steps))


def run_products(case: Case, steps: int, folder: Path, by_onednn: bool) -> None:
    """Large square products. torch's usual path on a CPU is MKL in fp32, and oneDNN is faster on some."""
    hardware.keep_freed_memory()
    left, right = torch.randn(2, PEAK_SIZE, PEAK_SIZE).to(DEVICE, hardware.DTYPES[PRECISION])
    for _ in range(steps):
        for _ in range(PEAK_PRODUCTS):
            if by_onednn and DEVICE.type == "cpu":
                torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
            else:
                left @ right
        end_turn()
