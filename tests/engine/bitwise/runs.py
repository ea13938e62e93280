from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import megatrain
from tests.helpers import layout, records, stored_tensors, train

# Seven micro-batches, which no count of ranks divides. Every iteration is clipped.
RUN = {
    "bitwise": True,
    "global_batch_size": 14,
    "micro_batch_size": 2,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "clip_grad": 0.2,
    "eod_mask_loss": True,
    "train_iters": 6,
    "eval_interval": 3,
}
STAGES = ["zero0", "zero1", "zero2", "zero3", "ddp"]


def engine(stage):
    return {"config": None, "engine": "ddp"} if stage == "ddp" else {"config": layout(stage)}


def trained(corpus, stage, save, **keywords):
    train(corpus, **engine(stage), save=save, **RUN | keywords)


def outcome(run):
    """All that must be the same: the logged numbers, and the bytes of the last weights and moments."""
    logged = [[record[key] for key in ("loss", "grad_norm", "digest", "skipped")] for record in records(run, "train")]
    tensors = stored_tensors(Path(run) / (Path(run) / "latest").read_text().strip())
    return {
        "logged": logged,
        "validations": [record["loss"] for record in records(run, "validation")],
        **{name: values.flatten().view(torch.uint8).numpy().tobytes() for name, values in tensors.items()},
    }


def differences(one, other):
    assert one.keys() == other.keys() and one["logged"]
    return [name for name in one if one[name] != other[name]]


class Planting(megatrain.Callback):
    """Multiplies a gradient of the iteration's first micro-batch, which is on the first rank, or of another rank's."""

    def __init__(self, iteration, factor, rank=0):
        self.iteration, self.factor, self.rank = iteration, factor, rank

    def on_train_begin(self, trainer):
        self.passes = 0
        trainer.model.blocks[0].register_forward_hook(lambda *call: self.plant(trainer, call[-1]))

    def plant(self, trainer, output):
        if trainer.progress.iteration + 1 == self.iteration and output.requires_grad and trainer.rank == self.rank:
            if self.passes % -(-7 // trainer.ranks.size) == 0:
                output.register_hook(lambda gradient: gradient * self.factor)
            self.passes += 1


class Branching(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 9), norm(9), nn.Dropout(0.2), nn.Linear(9, 3))
        self.rare = nn.Linear(5, 5)

    def forward(self, x, is_rare):
        return self.layers(self.rare(x) if is_rare else x)


def tuned(stage, save, branches=True, model=Branching):
    chance = torch.Generator().manual_seed(0)
    rows = [{"x": torch.randn(5, generator=chance), "y": number % 3} for number in range(23)]
    keywords = engine(stage)
    megatrain.finetune(
        model=model,
        forward_step=lambda model, batch: F.cross_entropy(
            model(batch["x"], branches and batch["x"][0, 0] > 1), batch["y"]
        ),
        train_data=rows,
        valid_data=rows,
        deepspeed_config=keywords.pop("config"),
        **{"bitwise": True, "global_batch_size": 10, "micro_batch_size": 2, "log_interval": 1, "epochs": 2} | keywords,
        save=save,
    )
