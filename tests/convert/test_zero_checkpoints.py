"""Folders that DeepSpeed's own `save_checkpoint` wrote."""

import argparse
import os

import numpy as np
import pytest
import torch
import transformers

import megatrain
from megatrain import InputError
from megatrain.distributed.ranks import join
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.engine import start_deepspeed
from megatrain.engine.deepspeed.patches.start_up import restore_torch
from tests.convert.test_huggingface import CONFIGS, OTHERS, TOKENS
from tests.helpers import finetune


def own_model():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(15, 7), torch.nn.Linear(7, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 15)]
    layers[3].weight = layers[0].weight
    layers[1].bias.requires_grad_(False)
    layers[2].register_buffer("visits", torch.tensor([3]))
    return torch.nn.Sequential(*layers)


def trainers_model(kind):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config({**CONFIGS, **OTHERS}[kind]())


def save_with_deepspeed(folder, stage, precision, kind=None):
    """Returns the fp32 weights, by DeepSpeed's own account."""
    ranks = join()
    start_deepspeed()
    model = trainers_model(kind) if kind else own_model()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trainable if p.dim() == dim]} for dim in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "sub_group_size": 50},
        precision: {"enabled": True, **({"initial_scale_power": 4} if precision == "fp16" else {})},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.01), config=config)
    output = engine(TOKENS.to(ranks.device))
    engine.backward(getattr(output, "logits", output).float().square().mean())
    engine.step()
    engine.save_checkpoint(folder, client_state={"args": argparse.Namespace(lr=1), "rng": np.random.get_state()})
    weights = {
        name: (deepspeed.utils.safe_get_full_fp32_param(p) if stage else p).detach().float().cpu().numpy()
        for name, p in model.named_parameters(remove_duplicate=False)
        if p.requires_grad
    }
    if kind:
        model.config.save_pretrained(folder)
    engine.destroy()
    restore_torch()
    return weights


@pytest.mark.parametrize(
    ("stage", "precision", "ranks"), [(0, "fp32", 1), (1, "fp16", 2), (2, "bf16", 2), (2, "fp32", 1), (3, "bf16", 2)]
)
def test_the_fp32_weights_load_from_any_stage(stage, precision, ranks, on, tmp_path):
    expected = on(ranks)(save_with_deepspeed, tmp_path, stage, precision)
    for path in [tmp_path, tmp_path / "global_step1"]:
        loaded = megatrain.load_model(
            path, into=own_model().apply(lambda layer: getattr(layer, "visits", TOKENS * 1).zero_())
        )
        for name, values in expected.items():
            np.testing.assert_array_equal(loaded.state_dict()[name], values)
        torch.testing.assert_close(loaded[1].bias, own_model()[1].bias, atol=2e-3, rtol=0)
        assert loaded[2].visits == 3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_a_trainers_folder_starts_a_run(kind, corpus, tmp_path, pair):
    expected, model = pair(save_with_deepspeed, tmp_path / "in", 3, "fp32", kind), trainers_model(kind).eval()
    model.load_state_dict({name: torch.from_numpy(values) for name, values in expected.items()})
    finetune(load_pretrained=tmp_path / "in", train_data=corpus, tokenizer="byte", lr=0, save=tmp_path / "run")
    output = megatrain.load_model(tmp_path / "run")(TOKENS)
    torch.testing.assert_close(getattr(output, "logits", output), model(TOKENS).logits)
    assert isinstance(output, torch.Tensor) == (kind == "gpt2")  # that one became the built-in model


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def test_a_missing_rank_a_cut_file_and_a_pickle_with_code_are_refused(tmp_path, pair):
    pair(save_with_deepspeed, tmp_path, 3, "fp32")
    model_file = min(tmp_path.glob("*/*_model_states.pt"))
    for damage, message in [
        (max(tmp_path.glob("*/*_optim_states.pt")).unlink, "saved by 2 ranks; copy the files of every rank"),
        (lambda: model_file.write_bytes(model_file.read_bytes()[:-99]), f"{model_file.name} is damaged"),
        (lambda: torch.save({"module": Trap(tmp_path / "sprung")}, model_file), "names os.makedirs, which is not"),
    ]:
        damage()
        with pytest.raises(InputError, match=message):
            megatrain.load_model(tmp_path, into=own_model())
    assert not (tmp_path / "sprung").exists()
