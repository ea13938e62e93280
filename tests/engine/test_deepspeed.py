"""DeepSpeed's configuration, its start-up and its memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import megatrain
from megatrain import InputError
from megatrain.engine.norms import squared_norm_of
from tests.helpers import ROOT, layout, train


def test_auto_is_filled_from_the_settings(corpus):
    auto = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto") | {
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    }
    run = {"clip_grad": 0.3, "adam_beta2": 0.9, "precision": "bf16", "train_iters": 4}
    assert train(corpus, auto, **run).steps == train(corpus, {"zero_optimization": {"stage": 3}}, **run).steps


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_a_scheduler_in_the_json_gives_deepspeeds_own_rates_across_a_resume(corpus, tmp_path, kind):
    from megatrain.engine.deepspeed import deepspeed

    arguments = {"warmup_num_steps": 3} | ({} if kind == "WarmupLR" else {"total_num_steps": 20})
    arguments |= {} if kind == "WarmupCosineLR" else {"warmup_max_lr": 0.01}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler, expected = getattr(deepspeed.runtime.lr_schedules, kind)(optimizer, **arguments), []
    for _ in range(10):
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    config = {"scheduler": {"type": kind, "params": dict.fromkeys(arguments, "auto")}}
    parts = [train(corpus, config, lr_decay_style=None, save=tmp_path, exit_interval=5) for _ in range(2)]
    assert [step.lr for part in parts for step in part.steps] == expected


def test_a_value_that_deepspeed_refuses_is_named(corpus):
    with pytest.raises(InputError, match=r'DeepSpeed refuses "reduce_bucket_size"'):
        train(corpus, {"zero_optimization": {"stage": 2, "reduce_bucket_size": -1}})


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("keys", [{"overlap_comm": True}, {"contiguous_gradients": False}, {"reduce_bucket_size": 300}])
@pytest.mark.slow
def test_communication_settings_leave_the_curve_alone(corpus, pair, stage, keys):
    curve = pair(train, corpus, {"zero_optimization": {"stage": stage, **keys}}, train_iters=4)
    assert curve.norms == pytest.approx(train(corpus, train_iters=4).norms, abs=1e-5)


def elements_held_while_building(corpus):
    made, held = [], []

    def watch(module, name, parameter):
        made.append(parameter)
        held.append(sum(each.numel() for each in set(made) if not each.is_meta))

    handle = torch.nn.modules.module.register_module_parameter_registration_hook(watch)
    train(corpus, "zero3", train_iters=1)
    handle.remove()
    return max(held)


def test_under_zero3_the_model_is_born_sharded(corpus, pair):
    assert pair(elements_held_while_building, corpus) == 3 * 18 * 18  # the largest matrix


def weights_alive_after_forward(corpus, compile):
    gathered, alive = [], []

    class Watch(megatrain.Callback):
        def on_train_begin(self, trainer):
            for block in trainer.model.blocks:
                block.register_forward_pre_hook(
                    lambda block, _: gathered.append(StorageWeakRef(block.attention.qkv.weight.untyped_storage()))
                )
            trainer.model.register_forward_hook(lambda *_: alive.extend(not storage.expired() for storage in gathered))

    config = layout("zero3")
    config["zero_optimization"]["stage3_max_reuse_distance"] = 0
    train(corpus, config, train_iters=1, global_batch_size=4, eval_iters=0, compile=compile, callbacks=[Watch()])
    return alive


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.slow
def test_zero3_frees_a_blocks_weights_after_its_forward_pass(corpus, pair, compile):
    assert pair(weights_alive_after_forward, corpus, compile) == [False, False]


def test_a_block_with_a_frozen_input_trains_under_zero3(corpus):
    from megatrain.models.transformer import Transformer

    def frozen_embeddings(settings):
        model = Transformer(settings)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        model.embedding.requires_grad_(False)
        return model

    plain, sharded = (train(corpus, config, model=frozen_embeddings, train_iters=3) for config in ["zero0", "zero3"])
    assert sharded.norms == pytest.approx(plain.norms, abs=1e-5)


def test_zero3_leaves_torch_as_it_found_it(corpus):
    train(corpus, "zero3", train_iters=1)
    assert F.linear is torch._C._nn.linear


@pytest.mark.slow
def test_a_killed_builds_lock_does_not_hang_the_next_and_deepspeed_starts_quietly(corpus):
    train(corpus, train_iters=1)
    stale = Path(torch.utils.cpp_extension._get_build_directory("fused_adam", False), "lock")
    stale.touch()
    command = [
        sys.executable,
        "-m",
        "megatrain",
        "pretrain",
        "--data-path",
        corpus,
        "--split",
        "1",
        "--train-iters",
        "1",
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=ROOT)
    finally:
        stale.unlink(missing_ok=True)
    assert "DeepSpeed's FusedAdam" in done.stdout
    assert "shm_comm" not in done.stdout
    assert "WARNING" not in done.stdout + done.stderr


def test_the_norm_of_a_large_gradient_keeps_its_digits():
    tensors = [torch.rand(2**24 + 5, generator=torch.Generator().manual_seed(0)), torch.ones(3, 3)]
    exact = torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()
    assert squared_norm_of(tensors).sqrt().item() == pytest.approx(exact, rel=1e-6)


def test_a_patch_whose_target_is_gone_stops_the_run(corpus, monkeypatch):
    from megatrain.engine.deepspeed.zero import Stage12Optimizer

    monkeypatch.delattr(Stage12Optimizer, "_average_expert_grad_norms")
    with pytest.raises(RuntimeError, match="patches _average_expert_grad_norms"):
        train(corpus, "zero1")
