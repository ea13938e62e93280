"""The Hugging Face Trainer's side of a benchmark. With Liger's kernels, it runs in an environment of its own."""

import json
import os
import sys
import tempfile
from collections.abc import Callable

import torch
import transformers
from turn import end_turn, trainers_turns


def main(job: dict, end_step: Callable[[], None] = end_turn) -> None:
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # or it would spread each batch over all the cards
    config = transformers.AutoConfig.for_model(**job["config"])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=job["experts"])
    tokens = torch.randint(config.vocab_size, (2 * job["steps"] * job["batch"] * job["ranks"], job["length"]))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            per_device_train_batch_size=job["batch"],
            max_steps=job["steps"],
            learning_rate=job["rate"],
            weight_decay=job["decay"],
            max_grad_norm=job["clip"],
            use_cpu=not torch.cuda.is_available(),
            bf16=job["precision"] == "bf16",
            torch_compile=job["compiles"],
            fsdp=job["ranks"] > 1,
            use_liger_kernel=job["liger"],
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[trainers_turns(end=end_step)]).train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
