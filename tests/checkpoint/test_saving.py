"""Saves in the background, what is kept, and `megatrain checkpoints`."""

import json
import shutil
import threading
import weakref

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatrain
from megatrain.checkpoint import writer
from megatrain.checkpoint.writer import BackgroundWriter
from megatrain.commands.main import main
from megatrain.contracts import Piece
from megatrain.errors import MegatrainError
from tests.helpers import command, records, stored_tensors, train


def names(run):
    return [entry["name"] for entry in command("checkpoints", run)["checkpoints"]]


@pytest.mark.parametrize("config", ["zero2", pytest.param("zero3", marks=pytest.mark.gpu)])
def test_training_goes_on_while_a_save_is_written_and_does_not_leak_into_it(corpus, tmp_path, monkeypatch, config):
    train(corpus, config, save=tmp_path / "foreground", save_interval=4, save_buffer_mb=0)
    released, save_file = threading.Event(), writer.save_file

    def held_back(*arguments):
        assert released.wait(60)
        save_file(*arguments)

    class Release(megatrain.Callback):
        def on_iteration_end(self, trainer, result):
            if trainer.progress.iteration == 7:
                assert not (tmp_path / "background/latest").exists()
                released.set()

    monkeypatch.setattr(writer, "save_file", held_back)
    train(corpus, config, save=tmp_path / "background", save_interval=4, callbacks=[Release()])
    for name in ["global_step4", "global_step10", "best"]:
        both = (stored_tensors(tmp_path / run / name) for run in ["foreground", "background"])
        torch.testing.assert_close(*both, rtol=0, atol=0)


def test_the_memory_of_saves_is_bounded_and_a_failed_one_frees_it():
    background, alive, peaks = BackgroundWriter(budget=1000), weakref.WeakSet(), []
    pieces = [Piece(str(number), (50,), 0, torch.zeros(50)) for number in range(40)]
    empty = torch.empty

    def counted(*arguments, **keywords):
        alive.add(tensor := empty(*arguments, **keywords))
        peaks.append(len(alive) * 200)
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", counted)
        failed = background.submit(pieces, lambda bundles: next(bundles)[99])
        written = []
        background.submit(pieces, lambda bundles: written.extend(p.name for each in bundles for p in each)).result(60)
    assert isinstance(failed.exception(), IndexError)
    assert written == [piece.name for piece in pieces]
    assert max(peaks) <= 1000


@pytest.mark.parametrize(
    ("keywords", "kept"),
    [
        ({"keep_last": 2}, [9, 10]),
        ({"keep_last": 2, "keep_every": 4}, [4, 8, 9, 10]),
        ({"keep_every": 4}, [4, 8, 10]),
    ],
)
def test_what_is_kept(corpus, tmp_path, keywords, kept):
    train(corpus, save=tmp_path, save_interval=3, eval_interval=2, **keywords)
    assert names(tmp_path) == [*(f"global_step{iteration}" for iteration in kept), "best"]


@pytest.mark.parametrize("at", [0, 5])
def test_free_space_is_checked_before_training_and_before_each_save(corpus, tmp_path, monkeypatch, at):
    free, usage = [10**9 * at], shutil.disk_usage(tmp_path)

    class Fill(megatrain.Callback):
        def on_iteration_end(self, trainer, result):
            assert at
            free[0] *= trainer.progress.iteration < at

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free[0]))
    with pytest.raises(MegatrainError, match=f"no space for a checkpoint of 0.1 MB in {tmp_path}"):
        train(corpus, save=tmp_path, save_interval=3, keep_last=1, save_buffer_mb=0, callbacks=[Fill()])
    assert names(tmp_path) == ["global_step3"] * bool(at)


def test_a_log_that_cannot_be_written_does_not_stop_the_run(corpus, tmp_path, capsys, monkeypatch):
    full = open("/dev/full", "w", buffering=1)  # noqa: SIM115 (the journal closes it)
    monkeypatch.setattr("megatrain.monitor.run_logger._append_to", lambda path: full)
    assert train(corpus, save=tmp_path).result.iteration == 10
    assert capsys.readouterr().err.count("could not write /dev/full: No space left") == 1


def test_checkpoints_names_the_damage_and_changes_nothing(corpus, tmp_path, capsys):
    train(corpus, save=tmp_path, save_interval=4)
    assert names(tmp_path / "global_step4") == ["global_step4"]
    (file,) = (tmp_path / "global_step10").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    capsys.readouterr()
    assert main(["checkpoints", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert f"global_step10        damaged: {file} does not match its checksum" in output
    assert "a resume starts from global_step8" in output
    assert file.exists()
    assert main(["checkpoints", str(tmp_path / "tensorboard")]) == main(["checkpoints"]) == 2


def test_a_cut_record_is_harmless_and_tensorboard_shows_one_curve(corpus, tmp_path):
    train(corpus, save=tmp_path, save_interval=4, exit_interval=7)
    shutil.rmtree(tmp_path / "global_step7")
    whole = records(tmp_path, "train")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"event": "tra')
    train(corpus, save=tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    lines.remove('{"event": "tra')
    iterations = [entry["iteration"] for entry in map(json.loads, lines) if entry["event"] == "train"]
    assert iterations == [entry["iteration"] for entry in whole] + list(range(5, 11))
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 11))
