"""A name is never taken for a pattern, and numbers in names count by their value."""

import pickle
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.checkpoint.atomic import atomic_for
from megatrain.data.text.corpus import source_of
from megatrain.data.text.indexed import IndexedWriter
from megatrain.storage.copies import copy_file, local_copy
from megatrain.storage.paths import is_pattern, matching_files, natural_key, path_of, remote_files
from tests.helpers import command, train

NAMES = ["seed[1]", "seed*", "seed?", "seed#1", "seed%31", "seed 1", "[s]eed1", "seed1?a"]


@given(st.lists(st.integers(0, 10**6), unique=True), st.sampled_from(["shard-{}.bin", "{}", "a/{}/b", "{}-of-10"]))
def test_numbers_sort_by_value_with_or_without_leading_zeros(numbers, form):
    for spelling in ("{}", "{:07}"):
        names = {number: form.format(spelling.format(number)) for number in numbers}
        assert sorted(names.values(), key=natural_key) == [names[number] for number in sorted(numbers)]


@given(st.lists(st.text("01a-/", max_size=5), unique=True))
def test_no_two_names_tie(names):
    assert len({tuple(natural_key(name)) for name in names}) == len(names)


def _write(path, content=b"x"):
    if not hasattr(path, "fs"):
        path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture(params=["disk", "bucket", "memory"])
def root(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("bucket")
    return str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_is_listed_copied_and_removed_by_its_own_name(root, name):
    own, other = path_of(f"{root}/{name}"), path_of(f"{root}/seed1")
    for folder in (own, other):
        for file in ("step/10.txt", "step/2.txt", "step/manifest.json", "latest"):
            _write(folder / file, folder.name.encode())
    assert not is_pattern(f"{root}/{name}")
    assert is_pattern(pattern := f"{root}/{name}/step/*.txt")
    assert matching_files(pattern) == [own / "step/2.txt", own / "step/10.txt"]
    assert sorted((own / "step").glob("*.json")) == [own / "step/manifest.json"]
    assert (local_copy(own) / "latest").read_text() == name
    assert pickle.loads(pickle.dumps(own / "latest")).read_text() == name
    atomic_for(own).move(own / "step", own / "aside")
    assert (own / "aside/2.txt").read_text() == name
    atomic_for(own).remove(own / "aside")
    (own / "latest").unlink()
    assert not any((own / each).exists() for each in ("step", "aside", "latest"))
    assert len(matching_files(f"{root}/seed1/**")) == 4


@pytest.mark.parametrize("name", ["web[1]", "web#1"])
def test_a_prefix_is_no_pattern_and_shards_need_no_leading_zeros(root, tmp_path, name):
    with IndexedWriter(tmp_path / "made", np.uint16) as writer:
        writer.add_document([1, 2])
    for stem in (name, "web1", "part-10", "part-2"):
        for kind in (".bin", ".idx"):
            copy_file(tmp_path / f"made{kind}", path_of(f"{root}/{stem}{kind}"))
    assert [shard.name for shard in source_of(f"{root}/{name}").shards] == [name]
    assert [shard.name for shard in source_of(f"{root}/part-*.idx").shards] == ["part-2", "part-10"]


@pytest.mark.parametrize("name", ["seed[1]", "s*e?d #1%31"])
@pytest.mark.slow
def test_a_run_leaves_the_run_that_its_name_would_match(corpus, s3, bucket, name):
    theirs = [f"{bucket}/seed1/{file}" for file in ("global_step1/manifest.json", "global_step2/a", "run.alive")]
    s3.pipe(dict.fromkeys(theirs, b"theirs"))
    run = {"save": f"{bucket}/{name}", "save_interval": 1, "keep_last": 1, "train_iters": 3, "eval_iters": 0}
    train(corpus, exit_interval=2, **run)
    assert len(train(corpus, **run).losses) == 1
    assert sorted(map(str, remote_files(path_of(f"{bucket}/seed1")))) == theirs
    assert "global_step3" in str(command("checkpoints", run["save"]))
