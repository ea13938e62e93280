"""The promise: the curve does not depend on interruptions."""

import json
import shutil
from functools import partial

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.errors import MegatrainError
from tests.comparing import assert_close, largest_gap
from tests.helpers import LAYOUTS, contents, records, stored_tensors, train

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "train_iters": 20}


def state_of(folder):
    return json.loads((folder / "manifest.json").read_text())["state"]


@pytest.mark.parametrize(
    ("config", "ranks", "precision"),
    [(config, ranks, "fp32") for config in LAYOUTS for ranks in (1, 2)]
    + [(f"zero{stage}", 2, precision) for stage in range(4) for precision in ("bf16", "fp16")],
)
@pytest.mark.crossing
def test_20_iterations_equal_10_and_10_bit_for_bit(corpus, tmp_path, on, config, ranks, precision):
    run = {
        **DROPOUT,
        "precision": precision,
        "micro_batch_size": 4,
        "loss_scale_window": 4,
        "initial_loss_scale": 2**17,
    }
    whole = on(ranks)(train, corpus, config, save=tmp_path / "whole", **run)
    first = on(ranks)(train, corpus, config, save=tmp_path / "parts", exit_interval=10, **run)
    second = on(ranks)(train, corpus, config, save=tmp_path / "parts", **run)
    assert first.steps + second.steps == whole.steps
    assert second.result == whole.result
    ours, theirs = tmp_path / "parts/global_step20", tmp_path / "whole/global_step20"
    torch.testing.assert_close(stored_tensors(ours), stored_tensors(theirs), atol=0, rtol=0)
    assert state_of(ours) == state_of(theirs)
    assert state_of(ours)["phases"][0]["adam_steps"] == 20 - whole.result.skipped_iterations > 10


@pytest.mark.parametrize("extra", [{"compile": True}, {"checkpoint_activations": True}, {"model": "llama"}])
@pytest.mark.slow
def test_other_paths_resume_bit_for_bit(corpus, tmp_path, extra):
    run = {**DROPOUT, "train_iters": 6, **extra}
    train(corpus, "zero2", save=tmp_path, exit_interval=3, **run)
    assert train(corpus, "zero2", save=tmp_path, **run).steps == train(corpus, "zero2", **run).steps[3:]


@pytest.mark.slow
def test_a_resume_is_bit_for_bit_on_several_threads(corpus, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    run = {**DROPOUT, "train_iters": 6, "hidden_size": 192, "ffn_hidden_size": 512}  # large enough to be divided
    train(corpus, "zero2", save=tmp_path, exit_interval=3, **run)
    assert train(corpus, "zero2", save=tmp_path, **run).steps == train(corpus, "zero2", **run).steps[3:]


def test_one_run_moves_through_every_layout(corpus, tmp_path, on):
    """It stops inside the warm-up, inside the decay and inside its second epoch."""
    run = {"train_iters": 24, "eod_mask_loss": True}
    whole, steps = train(corpus, **run), []
    stops = [("zero2", 2), ("zero3", 1), ("zero0", 2), ("zero3", 2), ("zero1", 1), ("zero3_offload", 2)]
    stops += [("zero0", 1), ("zero1", 2), ("zero2_offload", 1), ("zero2_offload", 2), ("zero2", 1), ("zero3", 2)]
    for number, (config, ranks) in enumerate(stops):
        part = on(ranks)(
            train, corpus, config, save=tmp_path, exit_interval=2, micro_batch_size=2 ** (number % 3), **run
        )
        steps += part.steps
    assert_close([step.loss for step in steps], whole.losses, 1e-5)
    assert_close([step.grad_norm for step in steps], whole.norms, 1e-5)
    assert [entry["lr"] for entry in records(tmp_path, "train")] == [step.lr for step in whole.steps]
    assert part.result.test_scores == pytest.approx(whole.result.test_scores, abs=1e-5)


def test_pieces_agree_with_deepspeeds_own_whole_tensors(corpus, tmp_path, pair):
    pair(compare_with_deepspeed, corpus, tmp_path / "2", "zero2")
    pair(compare_with_deepspeed, corpus, tmp_path / "3", "zero3")


def compare_with_deepspeed(corpus, run, config):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    expected = {}

    class Oracle(megatrain.Callback):
        def on_train_end(self, trainer):
            for name, parameter in trainer.model.named_parameters():
                expected[f"weights/{name}"] = safe_get_full_fp32_param(parameter).cpu().clone()
                for kind in ["exp_avg", "exp_avg_sq"]:
                    expected[f"optimizer/{kind}/{name}"] = safe_get_full_optimizer_state(parameter, kind).cpu().clone()

    train(corpus, config, save=run, train_iters=2, precision="bf16", callbacks=[Oracle()])
    torch.testing.assert_close(stored_tensors(run / "global_step2"), expected, atol=0, rtol=0)


def test_the_global_batch_and_precision_are_settled_at_the_first_start(corpus, tmp_path, pair):
    run = {"save": tmp_path, "global_batch_size": None, "micro_batch_size": 2}
    pair(train, corpus, exit_interval=2, **run | {"precision": "bf16"})
    train(corpus, **run | {"precision": "auto"})
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert (settings["global_batch_size"], settings["gradient_accumulation_steps"], settings["precision"]) == (
        4,
        2,
        "bf16",
    )


def test_a_log_line_reads_the_same_across_a_resume(corpus, tmp_path):
    train(corpus, save=tmp_path / "whole", log_interval=4)
    train(corpus, save=tmp_path / "parts", log_interval=4, train_iters=6)
    with (tmp_path / "parts/metrics.jsonl").open("a") as cut:
        cut.write('{"event": "tr')
    train(corpus, save=tmp_path / "parts", log_interval=4)
    lines = (tmp_path / "parts/metrics.jsonl").read_text().splitlines()
    lines.remove('{"event": "tr')
    losses = {entry["iteration"]: entry["loss"] for entry in map(json.loads, lines) if entry["event"] == "train"}
    whole = records(tmp_path / "whole", "train")
    assert largest_gap([losses[entry["iteration"]] for entry in whole], [entry["loss"] for entry in whole]) == 0


def test_a_finished_run_trains_nothing_more(corpus, tmp_path, capsys):
    first = train(corpus, save=tmp_path)
    again = train(corpus, save=tmp_path)
    assert (again.steps, again.result) == ([], first.result)
    assert "nothing is left to train" in capsys.readouterr().out


def test_load_resumes_elsewhere_only_while_save_is_empty(corpus, tmp_path):
    whole = train(corpus, eval_interval=2)
    train(corpus, save=tmp_path / "a", load=tmp_path / "a", exit_interval=4, eval_interval=2)
    before = contents(tmp_path / "a")
    middle = train(corpus, save=tmp_path / "b", load=tmp_path / "a", exit_interval=5, eval_interval=2)
    assert (tmp_path / "b/best_checkpointed_iteration.txt").read_text() == str(middle.result.best_iteration)
    assert middle.steps + train(corpus, save=tmp_path / "b", load=tmp_path / "a").steps == whole.steps[4:]
    assert contents(tmp_path / "a") == before


def test_best_has_no_optimizer_state_and_both_ways_to_start_from_it_say_so(corpus, tmp_path, capsys):
    whole = train(corpus, train_iters=6)
    train(corpus, "zero2", save=tmp_path / "a", train_iters=4)
    assert all(name.startswith("weights/") for name in stored_tensors(tmp_path / "a/best"))
    capsys.readouterr()

    resumed = train(corpus, "zero3", save=tmp_path / "b", load=tmp_path / "a/best", train_iters=6)
    assert "the optimizer is fresh" in capsys.readouterr().out
    assert resumed.losses[0] == pytest.approx(whole.losses[4], abs=1e-5)
    assert state_of(tmp_path / "b/global_step6")["phases"][0] == {
        "adam_steps": 2,
        "schedule_steps": 6,
        "loss_scale": None,
    }

    anew = {
        "data_path": corpus,
        "split": "80,10,10",
        "load_pretrained": tmp_path / "a",
        "lr": 0,
        "save": tmp_path / "c",
    }
    assert megatrain.pretrain(train_iters=1, **anew).iteration == 1
    assert f"weights of {tmp_path / 'a/best'} (its iteration 4); the optimizer is fresh" in capsys.readouterr().out
    torch.testing.assert_close(stored_tensors(tmp_path / "c/best"), stored_tensors(tmp_path / "a/best"), atol=0, rtol=0)
    shutil.rmtree(tmp_path / "a")
    assert megatrain.pretrain(train_iters=2, **anew).iteration == 2


@pytest.fixture(scope="module")
def _saved(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("saved")
    train(corpus, save=run, save_interval=2, exit_interval=4, eval_interval=2)
    return run


@pytest.fixture
def run(_saved, tmp_path):
    return shutil.copytree(_saved, tmp_path / "run", symlinks=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 3}, "another model: --num-layers was 2, and is now 3"),
        ({"num_attention_heads": 2}, "--num-attention-heads was 3, and is now 2"),
        ({"model": "llama"}, "--swiglu was False, and is now True"),
        ({"model": torch.nn.Linear(2, 2)}, "another model: weight is absent there"),
        ({"tokenizer": "byte"}, "not the char tokenizer"),
        ({"seed": 5}, "--seed was 1234, and is now 5"),
        ({"split": "70,20,10"}, "--split was 80,10,10"),
        ({"seq_length": 16}, "longer than --max-position-embeddings 15"),
        ({"micro_batch_size": 3, "global_batch_size": None}, "the resumed run's global batch of 8 is not a multiple"),
    ],
)
def test_a_resume_that_cannot_be_honoured_is_refused_and_loses_nothing(corpus, run, change, message):
    before = contents(run)
    with pytest.raises(InputError, match=message):
        train(corpus, save=run, **change)
    assert contents(run) == before


@pytest.mark.parametrize("new", ["dog", "dé"])
def test_changed_data_is_refused_and_moved_data_is_not(corpus, run, tmp_path, new):
    copy, before = tmp_path / "moved.jsonl", contents(run)
    copy.write_text(corpus.read_text().replace("cat", new, 1))
    with pytest.raises(InputError, match="data has changed"):
        train(copy, save=run)
    assert contents(run) == before
    copy.write_text(corpus.read_text())
    assert train(copy, save=run).result.iteration == 10


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "remove": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "change": flip_a_bit,
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", ["rank00000-000.safetensors", "manifest.json", "tokenizer-char.json"])
def test_a_damaged_newest_checkpoint_is_set_aside_and_the_run_goes_on(corpus, run, capsys, how, file):
    DAMAGE[how](run / "global_step4" / file)
    curve = train(corpus, save=run)
    assert f"damaged checkpoint: {run / 'global_step4' / file}" in capsys.readouterr().out
    assert (run / "global_step4.damaged").is_dir()
    assert curve.steps == train(corpus).steps[2:]


def test_with_no_whole_checkpoint_the_run_never_starts_over(corpus, run):
    for step in run.glob("global_step*"):
        flip_a_bit(step / "rank00000-000.safetensors")
    before = contents(run)
    with pytest.raises(InputError, match=r"no whole checkpoint.*does not match its checksum"):
        train(corpus, save=run)
    assert contents(run) == before
    for step in list(run.glob("global_step*")):
        shutil.rmtree(step)
    with pytest.raises(InputError, match="names a checkpoint that is gone"):
        train(corpus, save=run)


def test_a_newer_format_is_refused_and_not_taken_for_damage(corpus, run):
    manifest = run / "global_step4/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train(corpus, save=run)


def test_what_a_kill_leaves_of_a_save_is_harmless(corpus, run):
    (run / ".global_step6.tmp").mkdir()
    (run / "latest").write_text("global_step2")  # killed between the rename and the pointer
    assert train(corpus, save=run, train_iters=4).steps == []
    assert (run / "latest").read_text() == "global_step4"
    assert not list(run.glob(".*"))


def train_until_the_disk_fills(corpus, run):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(megatrain.Callback):
        def on_iteration_end(self, trainer, result):
            if trainer.rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        train(corpus, save=run, train_iters=5, eval_iters=0, callbacks=[Fill()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_when_one_rank_cannot_write_all_fail_and_the_last_checkpoint_stays(corpus, run, pair):
    for error in pair.each(train_until_the_disk_fills, corpus, run):
        assert type(error) is MegatrainError
        assert f"could not write {run}" in str(error)
        assert "too large" in str(error)
    assert (run / "latest").read_text() == "global_step4"
    assert not list(run.glob("*step5*"))


def test_large_checkpoints_are_cut_into_files(corpus, tmp_path, monkeypatch, run):
    monkeypatch.setattr("megatrain.checkpoint.writer.FILE_BYTES", 10_000)
    train(corpus, save=tmp_path / "cut", exit_interval=4)
    assert len(list((tmp_path / "cut/global_step4").glob("*.safetensors"))) > 3
    torch.testing.assert_close(stored_tensors(tmp_path / "cut/global_step4"), stored_tensors(run / "global_step4"))
