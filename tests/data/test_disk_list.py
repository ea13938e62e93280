"""Rows are kept on disk."""

import multiprocessing
import tracemalloc

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.config.settings import TableSettings
from megatrain.data.disk_list import DiskList
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import read_table
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.sft.config import SFTSettings
from megatrain.tasks.sft.task import SFTTask


@pytest.fixture(autouse=True)
def _small_buffer(monkeypatch):
    monkeypatch.setattr("megatrain.data.disk_list._BUFFER_BYTES", 256)


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1) | st.sampled_from([127, 128, -129, 2**15, 2**31]))), st.data()
)
def test_it_reads_as_a_list_does(items, data):
    kept, part = DiskList(np.array(item, np.int64) for item in items), data.draw(st.slices(len(items)))
    assert [each.tolist() for each in kept] == items
    assert [(each.tolist(), each.dtype) for each in kept[part]] == [(item, np.int64) for item in items[part]]


def test_forked_workers_read_it_at_once_and_it_leaves_no_file(tmp_path):
    texts = [str(number) * 50 for number in range(500)]
    kept = DiskList(texts, str(tmp_path))

    def check():
        assert list(kept) == texts

    workers = [multiprocessing.get_context("fork").Process(target=check) for _ in range(2)]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    assert ([worker.exitcode for worker in workers], list(tmp_path.iterdir())) == ([0, 0], [])


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--data-cache-path"):
        DiskList(["a" * 999], str(tmp_path / "file"))


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_memory_does_not_grow_with_the_chats(tmp_path, suffix):
    def peak(count):
        chats = [
            [{"role": "user", "content": f"{number} " * 800}, {"role": "assistant", "content": "yes"}]
            for number in range(100, 100 + count)
        ]
        frame, path = pandas.DataFrame({"messages": chats}), tmp_path / f"{count}{suffix}"
        frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_json(
            path, orient="records", lines=suffix == ".jsonl"
        )
        tracemalloc.start()
        try:
            table = read_table(str(path))
            inputs = TaskInputs(
                table, TableSettings(), SFTSettings(), Frame(ByteTokenizer(), 4096, None, "rows"), print
            )
            assert len(SFTTask(inputs).read(table, needs_label=True).token_counts) == count
            return np.array([tracemalloc.get_traced_memory()[1], path.stat().st_size])
        finally:
            tracemalloc.stop()

    memory, size = -peak(200) + peak(300)
    assert memory < size / 4
