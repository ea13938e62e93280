"""The trainers that the speed benchmarks race, each as a function that takes its steps in turns.

All get the same model, batch, threads and clipping, AdamW, and no dropout.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers.environments import command_of
from peers.turn import end_turn, trainers_turns
from turns import DEVICE, PRECISION, TakeTurns

from megatrain.config.keywords import read_keywords
from megatrain.config.resolve import OPTIONS, gather, resolve
from megatrain.config.settings import Settings
from megatrain.convert.families.table import config_of
from megatrain.models.transformer import flops_per_token
from megatrain.utils import hardware

RATE, DECAY, CLIP = 1e-4, 0.1, 1.0
PEAK_SIZE = 8192 if DEVICE.type == "cuda" else 4096
PEAK_PRODUCTS = 100 if DEVICE.type == "cuda" else 2


@dataclass(frozen=True)
class Case:
    preset: str
    vocabulary: int
    batch: int

    @property
    def keywords(self) -> dict[str, Any]:
        sizes = {"micro_batch_size": self.batch, "global_batch_size": self.batch}
        return {"preset": self.preset, "vocab_size": self.vocabulary, **sizes}

    @property
    def settings(self) -> Settings:
        return resolve(gather(read_keywords(self.keywords, OPTIONS, str)), ranks=1)

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.settings.data.seq_length

    @property
    def flops_per_step(self) -> int:
        return self.tokens_per_step * flops_per_token(self.settings.model, self.settings.data.seq_length)

    def tokens(self, steps: int) -> np.ndarray:
        shape = (2 * steps * self.batch, self.settings.data.seq_length)
        return np.random.default_rng(0).integers(self.vocabulary, size=shape)

    def transformers_model(self) -> Any:
        import transformers

        config = config_of(self.settings.model, self.preset) | {"use_cache": False}
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))


_SCALE = 4 if DEVICE.type == "cuda" else 1  # a GPU is idle between the kernels of a small batch
CASES = {
    "gpt-30m": Case("gpt-30m", 50_304, 8 * _SCALE),
    "gpt2": Case("gpt2", 50_257, 16 if DEVICE.type == "cuda" else 2),
    "llama-100m": Case("llama-100m", 32_000, 2 * _SCALE),
    "gpt-1.3b": Case("gpt-1.3b", 50_257, 2 * _SCALE),
    "tiny": Case("tiny", 512, 8),
}


def run_megatrain(case: Case, steps: int, folder: Path, zero_stage: int = 2, **changes: Any) -> None:
    """With the defaults for a run of real length, stopped early. It logs at every step."""
    import megatrain
    from megatrain.data.text.indexed import IndexedWriter

    with IndexedWriter(folder / "tokens", np.uint16) as writer:
        writer.add_document(case.tokens(steps).ravel())
    usual: dict[str, Any] = {
        "deepspeed_config": Path(__file__).parent.parent / "ds_configs" / f"zero{zero_stage}.json",
        "data_path": folder / "tokens",
        "split": "1",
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


def run_trainer(case: Case, steps: int, folder: Path, tuned: bool) -> None:
    import transformers

    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=case.batch,
        max_steps=steps,
        learning_rate=RATE,
        weight_decay=DECAY,
        max_grad_norm=CLIP,
        use_cpu=DEVICE.type == "cpu",
        bf16=tuned and PRECISION == "bf16",
        torch_compile=tuned,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(case.tokens(steps))]
    trainer = transformers.Trainer(case.transformers_model(), arguments, train_dataset=rows)
    trainer.add_callback(trainers_turns())
    trainer.train()


def run_plain_loop(case: Case, steps: int, folder: Path) -> None:
    """The model and its loss compiled whole, under autocast, with torch's fused AdamW."""
    model = case.transformers_model().to(DEVICE).train()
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
        end_turn()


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
    training = {"batch": case.batch, "steps": steps, "rate": RATE, "decay": DECAY, "clip": CLIP, "precision": PRECISION}
    return command_of("litgpt", config=config, tied=not model.untie_embeddings_and_output_weights, **training)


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
