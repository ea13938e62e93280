"""The manifest's list of pieces, and the tree by which it reaches the first rank."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.checkpoint.index import Index, entry_of, file_name, merged, overlapping
from megatrain.contracts import Piece
from megatrain.distributed.ranks import _place_in_tree, join


def index_of(rank, start, length, number=0, key="w"):
    piece = Piece("w", (10**9,), start, torch.empty(length, device="meta"))
    return Index({"w": entry_of(piece, file_name(rank, number), key)}, {})


def merged_by_tree(indexes, rank=0):
    return merged([indexes[rank], *(merged_by_tree(indexes, child) for child in _place_in_tree(rank, len(indexes))[1])])


places = st.tuples(st.integers(-1, 2), st.sampled_from([3, 3, 3, 2]), st.sampled_from([0, 0, 0, 1]), st.booleans())


@given(st.lists(places, min_size=1, max_size=12), st.integers(0, 36), st.integers(0, 36))
def test_a_merged_index_gives_back_the_very_pieces(steps, start, stop):
    indexes, rank, end = [], 20, 0
    for step, length, number, has_key in steps:
        rank += step
        indexes.append(index_of(rank, end, length, number, "w#1" if has_key and number else "w"))
        end += length
    pieces = [index.tensors["w"]["pieces"][0] for index in indexes]
    found = overlapping(merged_by_tree(indexes).tensors["w"]["pieces"], start, max(start, stop))
    plain = [{name: value for name, value in each.items() if name not in ("count", "rank_step")} for each in found]
    assert plain == [piece for piece in pieces if max(start, piece["start"]) < min(stop, piece["stop"])]


def test_a_tensor_that_4096_ranks_share_takes_two_entries():
    indexes = [index_of(rank, 7 * rank, 7 if rank < 4095 else 2) for rank in range(4096)]
    whole = merged_by_tree(indexes)
    assert [piece.get("count", 1) for piece in whole.tensors["w"]["pieces"]] == [4095, 1]
    assert len(json.dumps(whole)) < 300


@given(st.integers(1, 200))
def test_the_tree_reaches_every_rank_in_order_through_at_most_three_neighbours(size):
    def below(rank):
        children = _place_in_tree(rank, size)[1]
        assert len(children) <= 2
        assert all(_place_in_tree(child, size)[0] == rank for child in children)
        return [rank, *(each for child in children for each in below(child))]

    assert below(0) == list(range(size))


def _merge_names():
    ranks = join().in_background()
    return ranks.merged_on_first(str(ranks.rank), "".join)


def test_only_the_first_rank_gets_it_all(four):
    assert four.each(_merge_names) == ["0123", "12", "2", "3"]
