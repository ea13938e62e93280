"""torchtitan's side of a benchmark, on a GPU: one of its Llamas with its defaults, and no recomputation."""

import json
import os
import random
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader, HuggingFaceRandomAccessSource
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.tools import utils
from torchtitan.trainer import Trainer
from turn import end_turn


def write_data(job: dict, folder: Path) -> None:
    """It reads only text, so the random tokens are words. Each document fills a row, with its two markers."""
    words = {str(id): id for id in range(job["vocabulary"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "1", "eos_token": "2"}))
    plain = list(words)[3:]
    rows = 2 * job["steps"] * job["batch"] * job["ranks"]
    texts = (" ".join(random.choices(plain, k=job["length"] - 1)) for _ in range(rows))
    (folder / "texts.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def config_of(job: dict, folder: Path) -> Trainer.Config:
    files = {"data_files": str(folder / "texts.json")}
    source = HuggingFaceRandomAccessSource.Config(path="json", split="train", load_dataset_kwargs=files)
    rows = ConcatThenSplitPackingConfig(dataset=replace(DATASETS["c4_test"], source=source))
    adam = AdamW.Config(pattern=".*", lr=job["rate"], weight_decay=job["decay"])
    parallelism = ParallelismConfig()
    return Trainer.Config(
        model=build_model_config(job["flavor"], seq_len=job["length"], attn_backend="varlen", parallelism=parallelism),
        parallelism=parallelism,
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=job["vocabulary"])),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[adam]), max_norm=job["clip"]),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=job["batch"] * job["length"],
            max_context_length=job["length"],
            steps=job["steps"],
            disable_cuda_graphs=not job["cuda_graphs"],
        ),
        dataloader=GrainDataLoader.Config(dataset=rows, shuffle=False, max_num_documents=2 * job["batch"] + 1),
        activation_remat=None,
        hf_assets_path=str(folder),
        dump_folder=str(folder / "outputs"),
    )


def main(job: dict, end_step: Callable[[], None] = end_turn) -> None:
    if not find_spec("flash_attn_interface"):  # FlashAttention 3, which it wants on an H100, must be built by hand
        utils.get_cuda_flash_attention_impl = lambda: None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job["ranks"]), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    with tempfile.TemporaryDirectory() as folder:
        write_data(job, Path(folder))
        trainer = config_of(job, Path(folder)).build()
        step = trainer.train_step

        def step_in_turn(batches: object) -> None:
            step(batches)
            end_step()

        trainer.train_step = step_in_turn
        trainer.train()
        trainer.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
