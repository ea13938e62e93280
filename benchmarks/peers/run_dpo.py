"""TRL's side of `preferences.py`: its `DPOTrainer`, with a fused AdamW and no recomputation."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer
from turn import trainers_turns


def main(job: dict) -> None:
    rows = Dataset.from_list([json.loads(line) for line in Path(job["file"]).read_text().splitlines()])
    is_bf16 = job["precision"] == "bf16"
    rank = job["lora_rank"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = DPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "bfloat16" if is_bf16 and rank else "float32"},  # LoRA's base is frozen
            max_length=None,
            per_device_train_batch_size=1,  # a larger batch is padded, and slower on a CPU
            gradient_accumulation_steps=job["batch"],
            gradient_checkpointing=False,
            num_train_epochs=job["epochs"],
            learning_rate=job["lr"],
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            use_cpu=not torch.cuda.is_available(),
            bf16=is_bf16,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
        turns = [trainers_turns()] if job["takes_turns"] else []
        trainer = DPOTrainer(job["model"], args=arguments, train_dataset=rows, peft_config=lora, callbacks=turns)
        trainer.train()
    print(json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
