"""Splits, shuffles, packing, blends, and how batches reach the ranks."""

from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.config.settings import DataSettings
from megatrain.contracts import Loss, MicroBatch
from megatrain.data.batches import BatchSharder, TrainingBatches, to_device
from megatrain.data.samples import Examples, permute
from megatrain.data.schedule import Blend, DataSchedule
from megatrain.data.text.corpus import Corpus, parse_data_path
from megatrain.data.text.indexed import IndexedDataset
from megatrain.data.text.packing import PackedSamples, boundaries, parse_split, split_corpus
from megatrain.distributed.ranks import Ranks
from megatrain.utils.seeds import derive_seed
from tests.data.test_indexed import write


def numbered(folder, lengths):
    """A corpus in which each token is its own place."""
    places = count()
    documents = [[list(islice(places, length))] if length else [] for length in lengths]
    return Corpus("numbered", IndexedDataset(write(folder / "d", documents)))


def packed(corpus, seed, **settings):
    return PackedSamples(split_corpus(corpus, "1")[0], DataSettings(**settings), 1000, seed)


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_a_shuffle_is_a_permutation_that_can_be_sought(size, seed):
    order = permute(np.arange(size), size, seed)
    assert sorted(order) == list(range(size))
    assert permute([size // 2], size, seed)[0] == order[size // 2]


def test_small_shuffles_are_even():
    counts = Counter(tuple(permute(range(3), 3, seed)) for seed in range(600))
    assert len(counts) == 6
    assert min(counts.values()) > 65


def test_the_order_that_stored_runs_resume_through_never_changes():
    assert derive_seed(1234, "order", 0) == 545939965386581505
    assert permute(range(4), 10**12, 7).tolist() == [799238106462, 637256316159, 298385154049, 31155934842]


@given(st.lists(st.integers(0, 999), min_size=0, max_size=2), st.integers(1, 999), st.integers(0, 10**9))
def test_splits_cover_the_corpus_in_order(rest, first, size):
    shares = parse_split(",".join(map(str, [first, *rest])))
    ranges = boundaries(shares, size)
    assert (ranges[0][0], ranges[-1][1]) == (0, size)
    assert all(before[1] == after[0] for before, after in pairwise(ranges))
    assert all(
        abs(stop - start - share * size) <= (1 if share else 0)
        for (start, stop), share in zip(ranges, shares, strict=True)
    )


@pytest.mark.parametrize("text", ["", "a", "0,1", "1,-1", "1,1,1,1", "nan", "inf,1"])
def test_a_bad_split_is_refused(text):
    with pytest.raises(InputError, match="such as 90,10,0"):
        parse_split(text)


def test_10_documents_leave_the_test_split_empty_and_the_message_offers_one_that_works(tmp_path):
    corpus = numbered(tmp_path, [5] * 10)
    with pytest.raises(InputError, match=r"the test split of numbered empty.* 10 documents; try --split 8,1,1"):
        split_corpus(corpus, "949,50,1")
    assert [part.token_count for part in split_corpus(corpus, "8,1,1")] == [40, 5, 5]


def test_one_long_document_splits_by_tokens(tmp_path):
    training, validation, test = split_corpus(numbered(tmp_path, [0, 100, 0]), "90,10")
    assert (training.token_count, validation.start_of(0), validation.token_count, test) == (90, 90, 10, None)


LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(lambda lengths: sum(lengths) > 7)


@given(LENGTHS, st.integers(1, 7), st.integers(0, 99), st.integers(0, 3))
def test_an_epoch_takes_each_token_at_most_once_and_misses_less_than_a_sample(tmp_path, lengths, length, seed, epoch):
    samples = packed(numbered(tmp_path, lengths), seed, seq_length=length, eod_mask_loss=True)
    drawn = [samples.sample(epoch * len(samples) + place) for place in range(len(samples))]
    tokens, labels = (np.concatenate([sample[name] for sample in drawn]) for name in ("tokens", "labels"))
    assert sum(lengths) - 1 - length < len(set(tokens)) == len(tokens)
    ends_a_document = np.isin(tokens + 1, np.cumsum(lengths))
    assert labels.tolist() == np.where(ends_a_document, -100, tokens + 1).tolist()


@given(LENGTHS, st.integers(1, 30))
def test_evaluation_predicts_every_token_but_the_first_once(tmp_path, lengths, length):
    samples = packed(numbered(tmp_path, lengths), None, seq_length=length)
    labels = np.stack([samples.sample(place)["labels"] for place in range(len(samples))])
    assert sorted(labels[labels >= 0]) == list(range(1, sum(lengths)))


def test_packing_marks_documents_and_positions(tmp_path):
    sample = packed(
        numbered(tmp_path, [3, 0, 2, 2]), None, seq_length=6, reset_attention_mask=True, reset_position_ids=True
    ).sample(0)
    assert (sample["documents"].tolist(), sample["positions"].tolist()) == ([0, 0, 0, 1, 1, 2], [0, 1, 2, 0, 1, 0])


def test_each_epoch_and_seed_has_its_own_order(tmp_path):
    corpus = numbered(tmp_path, [9] * 20)
    orders = set()
    for samples in (packed(corpus, seed, seq_length=4) for seed in (1, 2)):
        orders |= {tuple(samples.sample(len(samples) * epoch + n)["tokens"][0] for n in range(9)) for epoch in (0, 1)}
    assert len(orders) == 4


@given(st.lists(st.floats(0.01, 9), min_size=1, max_size=4), st.integers(0, 40))
def test_a_blend_follows_megatrons_rule_from_any_cursor(weights, stop):
    taken, expected = [0] * len(weights), []
    for index in range(40):
        behind = [weight / sum(weights) * max(index, 1) - had for weight, had in zip(weights, taken, strict=True)]
        source = behind.index(max(behind))
        expected.append((source, taken[source]))
        taken[source] += 1
    blend = Blend([None] * len(weights), weights)
    first, cursors = blend.draw([0] * len(weights), stop)
    assert first + blend.draw(cursors, 40 - stop)[0] == expected


def batches(rank=0, size=1, micro=12, prefetch=False):
    blend = Blend([Examples(range(17), 1), Examples(range(100, 105), 1)], [2, 1])
    return TrainingBatches(
        DataSchedule.straight(blend, 12), BatchSharder(Ranks(rank, size), micro, list), 1, thread_safe=prefetch
    )


@given(st.sampled_from([(1, 3), (2, 1), (2, 6), (3, 2), (4, 3)]), st.integers(0, 5), st.booleans())
def test_any_layout_resumed_anywhere_sees_the_same_samples_in_the_same_order(layout, stop, prefetch):
    unbroken, interrupted = batches(), batches(prefetch=prefetch)
    for _ in range(stop):
        next(unbroken), next(interrupted)
    ranks = [batches(rank, *layout) for rank in range(layout[0])]
    for resumed in ranks:
        resumed.load_state_dict(interrupted.state_dict(), stop)
    interrupted.close()
    for _ in range(3):
        turns = zip(*map(next, ranks), strict=True)
        assert [sample for turn in turns for batch in turn for sample in batch.data] == next(unbroken)[0].data


def test_data_paths_take_weights_and_either_half_of_a_pair(tmp_path):
    prefix = write(tmp_path / "d.v1_text_document", [[[1]]])
    sources = parse_data_path(["0.5", f"{prefix}.idx", "0", str(prefix), "2", str(prefix)])
    assert [(source.weight, source.prefix) for source in sources] == [(0.5, prefix), (0, prefix), (2, prefix)]
    for words, message in [
        (["1", str(prefix), str(prefix)], "before every path"),
        (["-1", str(prefix)], "0 or more"),
        ([str(tmp_path / "d.v1")], "did you mean .*d.v1_text_document"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_data_path(words)


def test_every_usual_container_moves_to_the_device_and_the_hosts_copy_stays():
    from transformers import BatchEncoding

    data = {
        "list": [torch.ones(1), "text"],
        "encoding": BatchEncoding({"x": torch.ones(1)}),
        "record": Loss(torch.ones(1), 1),
    }
    moved = to_device(MicroBatch(data, data, 1, 0), torch.device("meta"))
    for side, device in [(moved.data, "meta"), (moved.on_host, "cpu")]:
        assert {x.device.type for x in [side["list"][0], side["encoding"]["x"], side["record"].total]} == {device}
