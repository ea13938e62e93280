"""LoRA adapters as `peft` stores them: read onto their base model, and written from a run."""
