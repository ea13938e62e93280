"""Decides whether the ids of two tokenizers stand for the same text."""

import re
from collections.abc import Sequence

Pieces = Sequence[str | None]  # how each id is spelt, or None if it has no token

# Publishers keep numbered spare tokens, such as <|reserved_special_token_3|>, and rename them in a model's variants.
_SPARE = re.compile(
    r"(?i)[<\[]\W*_*(reserved|unused|place.?holder|dummy|extra|special|control|pad|unk)\D*\d+\D*[>\]]"
    r"|[<\[]\W*(reserved|unused)\W*[>\]]"
)


def first_difference(ours: Pieces, theirs: Pieces, ends: tuple[int | None, int | None]) -> str | None:
    """Describe a token on which two vocabularies disagree. `ends` holds the end-of-document id of each.

    Either may have further tokens, or put its own in the place of the other's spare ones.
    """
    for id, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other and not (_is_spare(one) or _is_spare(other) or ends == (id, id)):
            return f"the id {id} is {one!r} in one and {other!r} in the other"
    their_ids = {piece: id for id, piece in enumerate(theirs)}
    for id, piece in enumerate(ours):
        if piece in their_ids and (id >= len(theirs) or theirs[id] != piece) and not _is_spare(piece):
            return f"{piece!r} is the id {id} in one and {their_ids[piece]} in the other"
    return None


def only_in_first(ours: Pieces, theirs: Pieces) -> list[str]:
    """Return the tokens, other than spare ones, that the second vocabulary lacks."""
    known = set(theirs)
    return [piece for piece in ours if piece and piece not in known and not _is_spare(piece)]


def _is_spare(piece: str | None) -> bool:
    return piece is None or _SPARE.fullmatch(piece) is not None
