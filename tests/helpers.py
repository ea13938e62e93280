import io
import json
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch

import megatrain
from megatrain.checkpoint.reader import Checkpoint
from megatrain.commands.main import main
from megatrain.config.keywords import read_keywords
from megatrain.config.resolve import OPTIONS, gather, resolve
from megatrain.distributed.ranks import Ranks

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
LAYOUTS = ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]

# Odd sizes, so that no tensor divides evenly among the ranks.
TINY = {
    "num_layers": 2,
    "hidden_size": 18,
    "num_attention_heads": 3,
    "ffn_hidden_size": 25,
    "seq_length": 15,
    "tokenizer": "char",
    "split": "80,10,10",
    "global_batch_size": 8,
    "micro_batch_size": 2,
    "train_iters": 10,
    "lr": 0.01,
    "lr_warmup_iters": 3,
    "lr_decay_style": "cosine",
    "lr_decay_iters": 20,
    "weight_decay": 0.1,
    "precision": "fp32",
    "log_interval": 1,
    "eval_iters": 1,
}


def layout(name):
    """A shipped config. Under ZeRO-3 even tiny tensors are sharded, as a real model's would be."""
    config = json.loads((ROOT / "ds_configs" / f"{name}.json").read_text())
    if name.startswith("zero3"):
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 20
    return config


class Recorder(megatrain.Callback):
    def __init__(self):
        self.steps, self.validations = [], []

    def on_iteration_end(self, trainer, result):
        self.steps.append(result)

    def on_validation_end(self, trainer, scores):
        self.validations.append(scores["loss"])


@dataclass
class Curve:
    result: object
    steps: list
    validations: list

    @property
    def losses(self):
        return [step.loss for step in self.steps]

    @property
    def norms(self):
        return [step.grad_norm for step in self.steps]


def record(config="zero0", callbacks=(), **keywords):
    recorder = Recorder()
    config = layout(config) if isinstance(config, str) else config
    result = megatrain.pretrain(deepspeed_config=config, callbacks=[recorder, *callbacks], **keywords)
    return Curve(result, recorder.steps, recorder.validations)


def train(corpus, config="zero0", **keywords):
    """The tiny built-in model."""
    return record(config, **{"data_path": corpus, **TINY, **keywords})


def finetune(config="zero0", **keywords):
    """The losses, and then those of the validations."""
    recorder = Recorder()
    run = {"lr": 0.01, "precision": "fp32", "global_batch_size": 8, "epochs": 1} | keywords
    megatrain.finetune(deepspeed_config=layout(config), callbacks=[recorder], **run)
    return [step.loss for step in recorder.steps] + recorder.validations


def command(name, *words, **keywords):
    """What a command prints with --json."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([name, "--json", *map(str, words), *flags(**keywords)]) == 0
    return json.loads(output.getvalue() or "null")


def evaluate(*words, **keywords):
    return command("evaluate", *words, **keywords)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings_of(ranks=1, deepspeed=None, resumed=None, **keywords):
    choices = read_keywords(keywords, OPTIONS, lambda name: "--" + name.replace("_", "-"))
    return resolve(gather(choices, deepspeed), ranks, resumed)


def flags(**keywords):
    return [word for name, value in keywords.items() for word in [f"--{name}", str(value)][: 1 if value is True else 2]]


def write_documents(path, texts):
    return write_rows(path, ({"text": text} for text in texts))


def records(run, event):
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def stored_tensors(folder):
    checkpoint = Checkpoint(Path(folder), Ranks())
    return {
        name: checkpoint.read(name, 0, torch.Size(entry["shape"]).numel()).view(entry["shape"])
        for name, entry in checkpoint.manifest.tensors.items()
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
