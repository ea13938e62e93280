"""A run in a bucket has all that one in a folder has."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.checkpoint import lock
from megatrain.checkpoint.lock import RunLock
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.errors import MegatrainError
from megatrain.storage.paths import path_of
from tests.comparing import assert_close
from tests.convert.test_exactness import config_of
from tests.convert.test_huggingface import TOKENS, saved_with_tokenizer
from tests.helpers import command, finetune, train
from tests.parallel.layouts import TENSOR
from tests.storage.server import use_endpoint

RUN = {"save_interval": 2, "eval_interval": 2, "train_iters": 8}


def train_there(endpoint, cache, *given, **keywords):
    use_endpoint(endpoint)
    return train(*given, data_cache_path=cache, **keywords)


def names_in(s3, url):
    return sorted(name.rpartition("/")[2] for name in s3.ls(url))


def test_a_run_resumes_on_another_layout_and_every_command_reads_it(corpus, server, s3, bucket, pair, tmp_path):
    s3.put(str(corpus), f"{bucket}/corpus.jsonl")
    run = RUN | {"save": f"{bucket}/run", "keep_last": 2, "sample_prompts": ["a"]}
    data = f"{bucket}/corpus.jsonl"
    first = pair(train_there, server.endpoint, tmp_path / "a", data, "zero1", exit_interval=4, **run | TENSOR)
    rest = train(data, "zero3", data_cache_path=tmp_path / "b", **run)
    whole = train(corpus, **run | {"save": tmp_path / "run"})
    assert_close(first.losses + rest.losses + first.validations + rest.validations, whole.losses + whole.validations)
    assert names_in(s3, run["save"]) == sorted({path.name for path in (tmp_path / "run").iterdir()} - {"best"})

    logged = command("logs", run["save"])
    assert [record["loss"] for record in logged["iterations"]] == pytest.approx(whole.losses, abs=1e-4)
    assert command("checkpoints", run["save"])["resumes_from"] == "global_step8"
    assert command("samples", run["save"], iteration=3)["samples"][0]["text"]
    expected = command("generate", load=tmp_path / "run", prompt="a", max_new_tokens=5, temperature=0)["text"]
    s3.pipe({f"{bucket}/.out.tmp": b"", f"{bucket}/out/model.safetensors": b"what a kill left"})
    command("export", load=f"{bucket}/run/best", output=f"{bucket}/out")
    for name in ("run", "out"):
        assert (
            command("generate", load=f"{bucket}/{name}", prompt="a", max_new_tokens=5, temperature=0)["text"]
            == expected
        )
    assert not any(b"dummy" in content for content in s3.cat(s3.find(run["save"])).values())


def test_a_resume_passes_over_damage_and_clears_what_a_kill_left(corpus, s3, bucket):
    run = RUN | {"save": f"{bucket}/run"}
    whole = train(corpus, **RUN).losses
    train(corpus, exit_interval=4, **run)
    [damaged] = s3.glob(f"{bucket}/run/global_step4/rank*")
    s3.pipe(damaged, s3.cat(damaged)[:-4] + b"oops")
    s3.pipe({f"{bucket}/run/.global_step6.tmp": b"", f"{bucket}/run/global_step6/rank7.safetensors": b"half"})
    for key in ("run/global_step6/rank8.safetensors", "run-of-another/file", "run/notes/file"):
        s3.call_s3("create_multipart_upload", Bucket=bucket[5:], Key=key)
    assert [step.name for step in RunFolder(run["save"]).steps()] == ["global_step4", "global_step2"]

    assert train(corpus, **run).losses == whole[2:]
    assert s3.exists(f"{bucket}/run/global_step4.damaged/manifest.json")
    assert not s3.glob(f"{bucket}/run/.*") and not s3.glob(f"{bucket}/run/global_step6/rank7*")
    assert {each["Key"] for each in s3.list_multipart_uploads(bucket[5:])} == {"run-of-another/file", "run/notes/file"}


def test_a_save_that_fails_leaves_the_last_checkpoint(corpus, server, bucket):
    server.answer = lambda method, path: (
        method == "PUT" and path.endswith("step4/manifest.json") and (403, "AccessDenied")
    )
    with pytest.raises(MegatrainError, match="earlier checkpoints are untouched"):
        train(corpus, save=f"{bucket}/run", **RUN | {"eval_iters": 0})
    assert [step.name for step in RunFolder(f"{bucket}/run").steps()] == ["global_step2"]


def test_throttling_is_retried(corpus, server, bucket):
    seen = set()
    server.answer = lambda method, path: "rank" in path and not (path in seen or seen.add(path)) and (503, "SlowDown")
    train(corpus, save=f"{bucket}/run", train_iters=1, eval_iters=0)
    assert seen and command("checkpoints", f"{bucket}/run")["resumes_from"] == "global_step1"


def test_one_job_at_a_time(corpus, s3, bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    with closing(RunLock(path_of(f"{bucket}/run"))) as held:
        held.take()
        held.sign()
        with pytest.raises(InputError, match=r"locked by another job \(process"):
            train(corpus, save=f"{bucket}/run")
        assert names_in(s3, f"{bucket}/run") == ["run.alive", "run.lock"]

    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        gone.wait()
    for beats, owner in [(10**6, f"{lock._process_space()} {gone.pid}"), (2, "another-host 1")]:
        monkeypatch.setattr(lock, "_MISSED_BEATS", beats)
        s3.pipe(f"{bucket}/run/run.alive", f"{owner} token".encode())
        with closing(RunLock(path_of(f"{bucket}/run"))) as taken:
            taken.take()


def replace_before_a_download(server, s3, url, content):
    """Have the object change after a reader has asked for its details, as it does while a job runs."""
    pending = [content]

    def answer(method, path):
        if method == "GET" and url.endswith(path) and pending:
            s3.pipe(url, pending.pop())

    server.answer = answer
    return pending


def test_a_beat_while_its_job_reads_the_heartbeat_is_no_failure(server, s3, bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 600)
    with closing(RunLock(path_of(f"{bucket}/run"))) as held:
        held.take()
        url = f"{bucket}/run/run.alive"
        pending = replace_before_a_download(server, s3, url, s3.cat(url) + b"next")
        held.check()
        assert not pending and not held.is_lost


def test_logs_reads_on_when_an_upload_replaces_the_file(corpus, server, s3, bucket):
    losses = train(corpus, train_iters=3, save=f"{bucket}/run").losses
    url = f"{bucket}/run/metrics.jsonl"
    whole = s3.cat(url)
    s3.pipe(url, whole[: len(whole) // 2])
    pending = replace_before_a_download(server, s3, url, whole)
    assert [record["loss"] for record in command("logs", f"{bucket}/run")["iterations"]] == pytest.approx(losses)
    assert not pending


def test_a_job_that_was_taken_for_dead_changes_nothing_more(corpus, s3, bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 600)

    class Supersede(megatrain.Callback):
        def on_iteration_end(self, trainer, result):
            s3.pipe(f"{bucket}/run/run.alive", b"another-host 1 token")

    with pytest.raises(MegatrainError, match="another job has taken over"):
        train(corpus, save=f"{bucket}/run", callbacks=[Supersede()], **RUN)
    assert not RunFolder(f"{bucket}/run").steps() and s3.cat(f"{bucket}/run/run.alive").startswith(b"another")


def test_a_missing_bucket_or_a_refused_key_is_one_error(corpus, server):
    with pytest.raises(InputError, match="in no bucket that exists; create absent"):
        train(corpus, save="s3://absent/run")
    server.answer = lambda method, path: (403, "InvalidAccessKeyId")
    with pytest.raises(InputError, match="refuses this job's credentials"):
        train("s3://closed/corpus.jsonl")


def test_a_bucket_that_can_only_be_read_is_one_error(corpus, server, bucket):
    server.answer = lambda method, path: method == "PUT" and (403, "AccessDenied")
    with pytest.raises(InputError, match=r"can't write .*; choose another --save"):
        train(corpus, save=f"{bucket}/run")


@pytest.mark.parametrize("base", ["a local folder", "a folder in the bucket", "a run in the bucket"])
@pytest.mark.slow
def test_lora_keeps_its_base_through_the_loss_of_the_disk(base, corpus, files, s3, bucket, tmp_path):
    source = tmp_path / "in" if base == "a local folder" else f"{bucket}/in"
    saved_with_tokenizer(config_of("llama"), tmp_path / "in")
    if base == "a run in the bucket":
        train(corpus, save=source, tokenizer="byte", train_iters=1)
    else:
        s3.put(str(tmp_path / "in"), f"{bucket}/in", recursive=True)
    run = {"task": "classify", "lora_rank": 2, "epochs": 2, **files}
    whole = finetune(load_pretrained=source, save=tmp_path / "run", **run)
    first = finetune(load_pretrained=source, save=f"{bucket}/run", exit_interval=8, **run)
    (tmp_path / "in").rename(tmp_path / "gone")
    assert sorted(first + finetune(save=f"{bucket}/run", **run)) == sorted(whole)
    there, here = (megatrain.load_model(folder)(TOKENS) for folder in (f"{bucket}/run", tmp_path / "run"))
    assert torch.equal(there, here)
    assert json.loads(s3.cat(f"{bucket}/run/test_results.json"))["type"] == "test"
    assert s3.exists(f"{bucket}/run/learning_curve.png")


def test_an_adapter_takes_its_own_base_into_a_bucket(base, corpus, bucket, tmp_path):
    finetune(load_pretrained=base, train_data=corpus, lora_rank=2, save=tmp_path / "run")
    command("export", load=tmp_path / "run", output=f"{bucket}/adapter", adapter=True)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(
        *(megatrain.load_model(each)(tokens) for each in (f"{bucket}/adapter", tmp_path / "run"))
    )
