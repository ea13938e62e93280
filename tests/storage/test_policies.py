"""A store need not allow everything."""

import pytest

from megatrain import InputError
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.storage import s3 as s3_module
from tests.helpers import train

RUN = {"save_interval": 1, "keep_last": 1, "train_iters": 3, "eval_iters": 0}


def _deletes(method, key, query, request):
    return method == "DELETE" or "delete" in query


def _is_beyond_its_folder(method, key, query, request):
    """Deny what a key for one folder, with none of the rarer permissions, is denied."""
    is_rare = ("uploads" in query and method == "GET") or "HTTP_X_AMZ_COPY_SOURCE" in request
    return is_rare or (not (key or query.get("prefix", "")).startswith("run/") and key != "run")


def test_a_denied_deletion_is_one_warning_and_the_run_resumes(corpus, server, bucket, capsys):
    server.denies = _deletes
    train(corpus, save=f"{bucket}/run", exit_interval=2, **RUN)
    assert len(train(corpus, save=f"{bucket}/run", **RUN).losses) == 1
    assert capsys.readouterr().err.count("was denied") == 1
    run = RunFolder(f"{bucket}/run")
    assert len(run.steps()) == 3
    with pytest.raises(InputError, match=r"deleting .* was denied"):  # which is more than tidying
        run.set_aside(run.step(3), "rolled-back")
    assert len(run.steps()) == 3


def test_a_key_for_one_folder_that_cannot_copy_or_list_uploads_keeps_a_run(corpus, server, bucket):
    server.denies = _is_beyond_its_folder
    train(corpus, save=f"{bucket}/run", exit_interval=2, **RUN)
    assert len(train(corpus, save=f"{bucket}/run", **RUN).losses) == 1
    run = RunFolder(f"{bucket}/run")
    assert (run.set_aside(run.step(3), "aside") / "manifest.json").is_file()
    assert not run.steps()
    for elsewhere in ({"data_path": f"{bucket}/text"}, {"load": f"{bucket}/other"}, {"save": f"{bucket}/run2"}):
        with pytest.raises(InputError, match="refuses this job's credentials"):
            train(corpus, **RUN, **elsewhere)


@pytest.mark.slow
def test_a_key_that_can_only_read_loads_a_run(corpus, server, bucket, tmp_path):
    train(corpus, save=f"{bucket}/run", exit_interval=2, **RUN)
    s3_module._checked.clear()
    server.denies = lambda method, *rest: method not in ("GET", "HEAD") or _is_beyond_its_folder(method, *rest)
    assert len(train(corpus, load=f"{bucket}/run", save=tmp_path / "here", **RUN).losses) == 1


@pytest.mark.slow
def test_a_key_that_cannot_list_reads_a_file(corpus, server, s3, bucket):
    s3.put(str(corpus), f"{bucket}/corpus.jsonl")
    server.denies = lambda method, key, query, request: not key
    assert train(f"{bucket}/corpus.jsonl", train_iters=1).losses == train(corpus, train_iters=1).losses
