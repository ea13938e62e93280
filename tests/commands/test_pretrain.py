"""The commands as a user runs them."""

import json
import os
import pty
import subprocess
import sysconfig
import termios
from pathlib import Path

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.distributed.ranks import join
from tests.data.test_indexed import write
from tests.helpers import ROOT, TINY, flags, records, train, write_documents
from tests.pair import free_port

SCRIPTS = Path(sysconfig.get_path("scripts"))


def launch(launcher, ranks, *arguments):
    option = "--num_gpus" if launcher == "deepspeed" else "--nproc-per-node"
    command = [
        SCRIPTS / launcher,
        option,
        str(ranks),
        "--master_port",
        str(free_port()),
        "launch/pretrain.py",
        *arguments,
    ]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_real_launchers_resume_each_other_and_a_new_process_is_bit_exact(corpus, tmp_path, pair):
    run = {"hidden_dropout": 0.1, "train_iters": 30}
    words = flags(
        data_path=corpus, save=tmp_path, deepspeed_config="ds_configs/zero2.json", exit_interval=15, **TINY | run
    )
    for launcher in ["deepspeed", "torchrun"]:
        done = launch(launcher, 2, *words)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("consumed samples") == 15
    assert [entry["loss"] for entry in records(tmp_path, "train")] == pair(train, corpus, "zero2", **run).losses


@pytest.mark.slow
def test_bad_input_under_the_launcher_exits_2_with_one_message(tmp_path):
    done = launch("deepspeed", 2, "--data-path", "missing.txt", "--save", tmp_path / "run")
    assert done.returncode == 2
    assert done.stderr.count("megatrain: error: --data-path missing.txt") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_error_on_the_second_rank_alone_is_shown(corpus, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os, megatrain\n"
        "class Lopsided(megatrain.Task):\n"
        "    def phases(self, model): return [megatrain.Phase('m', model, None, self.losses)]\n"
        "    def losses(self, m, b): return {'lm': 1.0 if os.environ['RANK'] == '1' else m(b['tokens']).sum()}\n"
    )
    done = launch("deepspeed", 2, *flags(data_path=corpus, task=f"{tmp_path}/own.py:Lopsided", **TINY))
    assert done.returncode != 0
    assert "megatrain: error: on rank 1: the loss is a float" in done.stderr


def test_a_folder_with_someone_elses_files_is_refused_as_a_run_folder(corpus, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for name in ["config.json", "results.json"]:
        (tmp_path / name).write_text("{}")
        with pytest.raises(InputError, match=f"holds {name}, which megatrain did not write"):
            train(corpus, save=tmp_path)
        assert (tmp_path / name).read_text() == "{}"
        (tmp_path / name).unlink()
    assert train(corpus, save=tmp_path, train_iters=1).result.iteration == 1


def test_the_closing_line_counts_skipped_iterations(corpus, capsys):
    result = train(corpus, precision="fp16", loss_scale=2.0**40, train_iters=2).result
    assert result.skipped_iterations == 2
    assert "done at iteration 2; 2 iterations were skipped" in capsys.readouterr().out


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(corpus):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [SCRIPTS / "megatrain", "pretrain", *flags(data_path=corpus, **TINY | {"train_iters": 2})]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.set_blocking(reader, False)
    assert b" left" in os.read(reader, 10_000)


def test_text_to_tokenizer_to_dataset_to_model_to_sample(tmp_path, capsys):
    text = write_documents(tmp_path / "a.jsonl", ["the cat sat on the mat"] * 40)
    tokenizer, prefix, run = tmp_path / "t.model", tmp_path / "p", tmp_path / "run"
    assert main(["train-tokenizer", *flags(input=text, vocab_size=275, output=tokenizer)]) == 0
    assert main(["preprocess", *flags(input=text, tokenizer=tokenizer, output_prefix=prefix, append_eod=True)]) == 0
    settings = TINY | {
        "tokenizer": tokenizer,
        "train_iters": 80,
        "lr_decay_iters": 80,
        "lr": 0.02,
        "micro_batch_size": 8,
    }
    assert main(["--local_rank=0", "pretrain", *flags(data_path=f"{prefix}_text_document", save=run, **settings)]) == 0
    tokenizer.unlink()
    capsys.readouterr()
    assert main(["generate", *flags(load=run, prompt="the cat", temperature=0, json=True)]) == 0
    said, noted = capsys.readouterr()
    assert json.loads(said)["text"] == "the cat sat on the mat"
    assert f"using {run / 'best'}" in noted
    model = megatrain.load_model(run)
    assert (model.training, model.head.weight is model.embedding.tokens.weight) == (False, True)


def test_preprocessed_characters_train_as_the_raw_text_does(corpus, tmp_path):
    assert (
        main(["preprocess", *flags(input=corpus, tokenizer="char", output_prefix=tmp_path / "p", append_eod=True)]) == 0
    )
    assert train(tmp_path / "p_text_document", tokenizer=None).steps == train(corpus).steps
    with pytest.raises(InputError, match="was made by a char tokenizer"):
        train(tmp_path / "p_text_document", tokenizer="byte")


def test_megatrons_openwebtext_pair_trains_as_it_is(shared, capsys):
    curve = train(shared / "megatron-indexed/meg-gpt2-openwebtext_text_document", "zero2", tokenizer=None, split=None)
    assert "1,361,845 tokens in 1,000 documents" in capsys.readouterr().out
    assert curve.losses[-1] < curve.losses[0] == pytest.approx(torch.tensor(5000.0).log().item(), abs=0.05)


def test_document_masks_reach_the_model(corpus):
    choices = [{}, {"reset_attention_mask": True}, {"reset_position_ids": True}, {"eod_mask_loss": True}]
    assert len({train(corpus, train_iters=1, **choice).losses[0] for choice in choices}) == 4


def test_a_model_and_a_task_come_from_a_file(corpus, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "import torch, megatrain\n"
        "def bigram(settings): return torch.nn.Embedding(settings.vocab_size, settings.vocab_size)\n"
        "class Shrink(megatrain.Task):\n"
        "    def phases(self, model):\n"
        "        return [megatrain.Phase('m', model, None, lambda m, b: {'lm': m(b['tokens']).square().mean()})]\n"
    )
    model = f"{tmp_path}/own.py:bigram"
    assert train(corpus, "zero3", model=model).losses[0] > 2.5
    assert train(corpus, model=model, task=f"{tmp_path}/own.py:Shrink").losses[0] < 1.5
    with pytest.raises(InputError, match="defines no bigrm; did you mean bigram"):
        train(corpus, model=f"{tmp_path}/own.py:bigrm")


def train_with_own_cache(corpus, folder):
    return train(corpus, data_cache_path=folder / str(join().rank))


def test_ranks_with_separate_empty_caches_see_the_same_order(corpus, tmp_path, pair):
    assert pair(train_with_own_cache, corpus, tmp_path).losses == pytest.approx(train(corpus).losses, abs=1e-5)
    assert [len(list((tmp_path / rank).glob("*.idx"))) for rank in "01"] == [1, 1]


def train_on_own_path(paths):
    return train(paths[join().rank])


def test_a_file_that_one_rank_lacks_or_has_changed_stops_both(corpus, tmp_path, pair):
    other = tmp_path / "other.jsonl"
    assert all("other.jsonl is neither" in str(error) for error in pair.each(train_on_own_path, [corpus, other]))
    other.write_text(corpus.read_text().replace("cat", "dog"))
    assert all("different data" in str(error) for error in pair.each(train_on_own_path, [corpus, other]))


def train_unscanned(prefix):
    from megatrain.data.text import corpus

    before = corpus.SCAN_LIMIT_BYTES, corpus._PROBES, corpus._PROBE_TOKENS
    corpus.SCAN_LIMIT_BYTES, corpus._PROBES, corpus._PROBE_TOKENS = 0, 2, 1
    try:
        return train(prefix, tokenizer=None, vocab_size=10, split="1")
    finally:
        corpus.SCAN_LIMIT_BYTES, corpus._PROBES, corpus._PROBE_TOKENS = before


def test_a_corpus_too_large_to_scan_has_its_ids_checked_batch_by_batch(tmp_path, pair):
    for error in pair.each(train_unscanned, write(tmp_path / "d", [[[1] * 200 + [77] + [1] * 200]])):
        assert isinstance(error, InputError)
        assert "token id 77, beyond the vocabulary of 10" in str(error)


def test_bad_input_exits_2_before_the_run_folder_exists(corpus, tmp_path, capsys):
    ids, empty, short = write(tmp_path / "ids", [[[300] * 99]]), tmp_path / "empty.txt", tmp_path / "short.txt"
    empty.touch()
    short.write_text("abc")
    write(tmp_path / "half", [[[1]]])
    (tmp_path / "half.bin").unlink()
    cases = [
        ({}, "give --data-path"),
        ({"data_path": empty}, "empty.txt holds no text"),
        ({"data_path": short}, "too few for one sample"),
        ({"data_path": tmp_path / "half"}, "half.bin: No such file"),
        ({"data_path": ids, "tokenizer": "byte"}, "token id 300, beyond the vocabulary of 257"),
        ({"data_path": ids, "tokenizer": "char"}, "already tokens"),
        ({"data_path": corpus, "vocab_size": 100}, "smaller than the byte tokenizer's 257"),
        ({"data_path": corpus, "tokenizer": short}, "not a whole SentencePiece model"),
        ({"data_path": corpus, "tokenizer": empty}, "not a whole SentencePiece model"),
        ({"data_path": corpus, "vocab_file": short}, "together with --merge-file"),
        ({"data_path": corpus, "load": tmp_path}, "holds no checkpoint"),
        ({"data_path": corpus, "load_pretrained": tmp_path / "none"}, "is not a folder"),
        ({"data_path": corpus, "save": short}, "not a run folder"),
        ({"data_path": corpus, "save": short / "run"}, "choose another --save"),
        ({"data_path": corpus, "data_cache_path": short}, "--data-cache-path"),
    ]
    for keywords, message in cases:
        assert main(["pretrain", *flags(**{"save": tmp_path / "run", "split": 1, **keywords})]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert not (tmp_path / "run").exists()


def test_low_precision_on_hardware_without_it_is_warned_of(corpus, capsys, monkeypatch):
    monkeypatch.setattr("megatrain.utils.hardware.computes_natively", lambda precision, device: precision == "fp32")
    train(corpus, precision="auto", train_iters=1)
    assert ", fp32, " in capsys.readouterr().out
    train(corpus, precision="bf16", train_iters=1)
    assert "no bf16 instructions" in capsys.readouterr().out


def test_auto_precision_is_bf16_where_the_hardware_has_it_and_the_json_allows(corpus, capsys, monkeypatch):
    monkeypatch.setattr("megatrain.utils.hardware.computes_natively", lambda precision, device: True)
    train(corpus, precision="auto", train_iters=1)
    assert "bf16 with fp32 masters" in capsys.readouterr().out
    train(corpus, {"bf16": {"enabled": False}}, precision="auto", train_iters=1)
    assert ", fp32, " in capsys.readouterr().out
