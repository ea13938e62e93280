"""litgpt's side of `speed.py`: its own pretraining loop, which compiles the model, with a fused AdamW."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from turn import end_turn


def main(job: dict) -> None:
    config = Config(name="raced", **job["config"])
    batch = job["batch"]
    rows: Any = torch.randint(config.vocab_size, (2 * job["steps"] * batch, config.block_size + 1))

    class RandomTokens(DataModule):
        def train_dataloader(self) -> DataLoader:
            return DataLoader(rows, batch)

        val_dataloader = train_dataloader

    def turns() -> Iterator[None]:
        for _ in range(job["steps"] - 1):
            yield end_turn()
        end_turn()
        sys.exit()  # before it saves the model

    taken = turns()
    register_optimizer_step_post_hook(lambda *unused: next(taken))
    train = TrainArgs(
        save_interval=None,
        global_batch_size=batch,
        micro_batch_size=batch,
        max_tokens=10**12,
        max_norm=job["clip"],
        tie_embeddings=job["tied"],
    )
    adam = {"lr": job["rate"], "weight_decay": job["decay"], "fused": True}
    with tempfile.TemporaryDirectory() as folder:
        pretrain.setup(
            "raced",
            model_config=config,
            out_dir=Path(folder),
            precision="bf16-mixed" if job["precision"] == "bf16" else "32-true",
            data=RandomTokens(),
            train=train,
            eval=EvalArgs(interval=10**9, max_iters=1, final_validation=False),
            optimizer={"class_path": "torch.optim.AdamW", "init_args": adam},
            devices=1,
            logger_name="csv",
        )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
