import pytest
import torch

import megatrain
from megatrain.monitor.run_logger import iteration_line
from megatrain.utils.hardware import peak_tflops
from tests.helpers import records, train

WIDE = {"model": "llama", "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "seq_length": 128}


@pytest.mark.parametrize(
    ("card", "precision", "tf32", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", False, 989),
        ("NVIDIA H100 PCIe", "fp16", False, 756),
        ("NVIDIA A100-SXM4-80GB", "fp32", True, 156),
        ("NVIDIA A100-SXM4-80GB", "fp32", False, 19.5),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", False, None),
        ("NVIDIA L40S", "bf16", False, 362),
        ("NVIDIA T400", "fp16", False, None),
        ("CPU, 2 threads", "fp32", False, None),
    ],
)
def test_known_cards_have_a_peak(card, precision, tf32, peak):
    assert peak_tflops(card, precision, tf32) == peak


def test_the_log_of_a_known_card_has_its_mfu(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.utils.hardware.describe", lambda device: "Tesla T4")
    monkeypatch.setattr("megatrain.models.model_source.flops_per_token", lambda *sizes: 10**9)
    train(corpus, save=tmp_path, train_iters=1)
    (record,) = records(tmp_path, "train")
    assert record["mfu"] == pytest.approx(record["tokens_per_second"] * 1e9 / 8.1e12, abs=2e-4)
    assert f"MFU: {100 * record['mfu']:.2f}% |" in iteration_line(record, 1)


def kernel_switches():
    return {
        "matmul tf32": torch.backends.cuda.matmul.allow_tf32,
        "cudnn tf32": torch.backends.cudnn.allow_tf32,
        "cudnn attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


class Switches(megatrain.Callback):
    def on_train_begin(self, trainer):
        self.on = {name for name, value in kernel_switches().items() if value}
        with trainer.engine.evaluating():
            self.on_in_evaluation = {name for name, value in kernel_switches().items() if value}


@pytest.mark.parametrize(
    ("flags", "on"),
    [
        ({}, {"cudnn attention"}),
        ({"tf32": True}, {"matmul tf32", "cudnn tf32", "cudnn attention"}),
        ({"deterministic_mode": True}, {"deterministic"}),
        ({"model": "glm"}, set()),  # its samples differ in length
    ],
)
def test_the_choice_of_kernels_lasts_as_long_as_the_run(corpus, flags, on):
    before = kernel_switches()
    train(corpus, train_iters=1, callbacks=[switches := Switches()], **flags)
    assert switches.on == on
    assert switches.on_in_evaluation == on - {"cudnn attention"}
    assert kernel_switches() == before


@pytest.mark.gpu
def test_a_deterministic_resume_is_exact(corpus, tmp_path):
    run = WIDE | {"deterministic_mode": True, "precision": "bf16", "attention_dropout": 0.1}
    halves = [train(corpus, save=tmp_path, exit_interval=5, **run) for _ in range(2)]
    assert halves[0].losses + halves[1].losses == train(corpus, **run).losses


@pytest.mark.gpu
@pytest.mark.parametrize("recomputation", [None, "selective", "full"])
def test_packed_documents_give_the_same_curve_through_flex_attention(corpus, recomputation):
    run = WIDE | {"reset_attention_mask": True, "reset_position_ids": True, "lr": 1e-3}
    fused = train(corpus, compile=True, recompute_granularity=recomputation, **run)
    assert fused.losses == pytest.approx(train(corpus, compile=False, **run).losses, abs=1e-3)


@pytest.mark.gpu
def test_the_passes_never_wait_for_the_gpu(corpus):
    class Strict(megatrain.Callback):
        def on_iteration_begin(self, trainer):
            if trainer.progress.iteration == 2:
                embedding = trainer.model.embedding
                embedding.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
                embedding.tokens.weight.register_hook(lambda _: torch.cuda.set_sync_debug_mode("default"))

    try:
        assert len(train(corpus, "zero2", precision="bf16", eval_iters=0, callbacks=[Strict()], **WIDE).losses) == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")
