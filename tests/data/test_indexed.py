import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.text.corpus import Corpus
from megatrain.data.text.indexed import IndexedDataset, IndexedWriter, index_header, pair_of


def write(prefix, documents, dtype=np.uint16):
    with IndexedWriter(prefix, dtype) as writer:
        for sequences in documents:
            writer.add_document(*sequences)
    return prefix


def test_the_worked_example(tmp_path):
    tokens, index = pair_of(write(tmp_path / "d", [[[5, 6, 7]], [[8, 9]]]))
    assert tokens.read_bytes() == struct.pack("<5H", 5, 6, 7, 8, 9)
    assert index.read_bytes() == b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)


@given(
    st.lists(st.lists(st.lists(st.integers(0, 127), max_size=4), max_size=3), max_size=5),
    st.sampled_from(["u1", "i1", "i2", "i4", "i8", "u2"]),
)
def test_any_documents_come_back(tmp_path, documents, dtype):
    dataset = IndexedDataset(write(tmp_path / "d", documents, dtype))
    assert [[sequence.tolist() for sequence in document] for document in dataset.documents()] == documents


@pytest.mark.parametrize("name", ["meg-gpt2-openwebtext_text_document", "ag_news_prompt_targets_document"])
def test_megatrons_own_files_are_rewritten_byte_for_byte(shared, tmp_path, name):
    original = IndexedDataset(shared / "megatron-indexed" / name)
    copies = pair_of(write(tmp_path / name, original.documents(), original.dtype))
    assert [path.read_bytes() for path in copies] == [original.bin_path.read_bytes(), original.idx_path.read_bytes()]


def test_a_multimodal_tail_is_read(tmp_path):
    _, index = pair_of(write(tmp_path / "d", [[[5]], [[8, 9]]]))
    index.write_bytes(index.read_bytes() + b"\0\1")
    assert IndexedDataset(tmp_path / "d").modes.tolist() == [0, 1]


def test_offsets_past_2_to_the_31_bytes_are_exact_and_the_corpus_is_only_probed(tmp_path):
    tokens, index = pair_of(tmp_path / "big")
    columns = struct.pack("<3i3q4q", 2**30 + 1, 2**30, 3, 0, 2**31 + 2, 2**32 + 2, 0, 1, 2, 3)
    index.write_bytes(index_header(np.dtype("<u2"), 3, 4) + columns)
    with tokens.open("wb") as sparse:
        sparse.seek(2**32 + 2)
        sparse.write(struct.pack("<3H", 7, 8, 9))
    corpus = Corpus("big", IndexedDataset(tmp_path / "big"))
    assert corpus.dataset.offsets.tolist() == [0, 2**31 + 2, 2**32 + 2]
    assert corpus.dataset[2].tolist() == [7, 8, 9]
    assert not corpus.is_scanned
    before = corpus.fingerprint
    with tokens.open("r+b") as sparse:
        sparse.write(b"\1")
    assert Corpus("big", IndexedDataset(tmp_path / "big")).fingerprint != before


def test_a_sequence_that_outgrows_the_index_goes_on_in_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.data.text.indexed.LONGEST_SEQUENCE", 4)
    with IndexedWriter(tmp_path / "d", np.uint16) as writer:
        for _ in range(3):
            writer.extend([1, 2])
        writer.end_document()
    dataset = IndexedDataset(tmp_path / "d")
    assert (dataset.lengths.tolist(), dataset.document_count) == ([4, 2], 1)


def patched(offset, new):
    return lambda content: content[:offset] + new + content[offset + len(new) :]


@pytest.mark.parametrize(
    ("half", "damage", "message"),
    [
        (0, lambda content: content[:-2], "sequence 1 lies outside the 8 bytes of .*d.bin"),
        (1, patched(50, struct.pack("<q", 2**63 - 2)), "sequence 1 lies outside"),
        (1, patched(34, struct.pack("<i", -1)), "sequence 0 lies outside"),
        (1, patched(74, struct.pack("<q", 1)), "document index does not rise"),
        (1, lambda content: content[:-1], "81 bytes where its header implies 82"),
        (1, lambda content: b"", "does not start with the header"),
        (1, patched(0, b"TNTIDX\0\0"), "TNTIDX.*rebuild it as mmap"),
        (1, patched(9, b"\2"), "version 2"),
        (1, patched(17, b"\6"), "dtype code 6"),
    ],
)
def test_damage_is_refused_naming_the_file(tmp_path, half, damage, message):
    path = pair_of(write(tmp_path / "d", [[[5, 6, 7]], [[8, 9]]]))[half]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"d.idx .*{message}"):
        IndexedDataset(tmp_path / "d")


@given(st.integers(0, 81), st.integers(0, 255))
def test_any_changed_byte_of_an_index_is_refused_or_stays_inside_the_tokens(tmp_path, offset, byte):
    _, index = pair_of(write(tmp_path / "d", [[[5, 6, 7]], [[8, 9]]]))
    index.write_bytes(patched(offset, bytes([byte]))(index.read_bytes()))
    try:
        dataset = IndexedDataset(tmp_path / "d")
    except InputError as error:
        assert "d.idx" in str(error)
    else:
        assert [len(dataset[n]) for n in range(len(dataset))] == dataset.lengths.tolist()


def test_a_failed_write_leaves_the_old_pair(tmp_path):
    write(tmp_path / "d", [[[1]]])
    with pytest.raises(KeyError), IndexedWriter(tmp_path / "d", np.uint16) as writer:
        writer.add_document([2, 3])
        raise KeyError
    assert (IndexedDataset(tmp_path / "d")[0].tolist(), len(list(tmp_path.iterdir()))) == ([1], 2)


@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=12), st.integers(1, 5))
def test_an_index_is_the_same_however_many_entries_are_handled_at_once(tmp_path_factory, documents, at_once):
    folder = tmp_path_factory.mktemp("parts")
    for name, size in [("whole", 2**16), ("parts", at_once)]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("megatrain.data.text.indexed._AT_ONCE", size)
            with IndexedWriter(folder / name, np.uint16) as writer:
                for lengths in documents:
                    writer.add_document(*map(np.arange, lengths))
            assert IndexedDataset(folder / name).document_lengths().tolist() == list(map(sum, documents))
    assert (folder / "whole.idx").read_bytes() == (folder / "parts.idx").read_bytes()
