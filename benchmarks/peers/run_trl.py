"""TRL's side of `chats.py`: its `SFTTrainer`, with packing, a fused AdamW and no recomputation."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
from turn import trainers_turns


def main(job: dict) -> None:
    chats = [json.loads(line)["messages"] for line in Path(job["file"]).read_text().splitlines()]
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    is_bf16 = job["precision"] == "bf16"
    rank = job["lora_rank"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "bfloat16" if is_bf16 and rank else "float32"},  # LoRA's base is frozen
            packing=True,
            max_length=job["length"],
            per_device_train_batch_size=1,  # it joins a batch's rows into one, over which attention would be dense
            gradient_accumulation_steps=job["rows_in_a_step"],
            gradient_checkpointing=False,
            num_train_epochs=job["epochs"],
            optim="adamw_torch_fused",
            use_cpu=not torch.cuda.is_available(),
            bf16=is_bf16,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
        turns = trainers_turns("on_epoch_end")
        SFTTrainer(job["model"], arguments, train_dataset=rows, peft_config=lora, callbacks=[turns]).train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
