import gc
import weakref
from contextlib import ExitStack
from itertools import count

import pytest

from megatrain.utils.garbage import long_lived


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("megatrain.utils.garbage._earlier_uses", count())


class Cycle:
    def __init__(self):
        self.itself = self


def test_only_older_objects_are_hidden_from_the_collector_and_only_for_a_while():
    with ExitStack() as run:
        with long_lived(until=run):
            older = weakref.ref(Cycle())
        newer = weakref.ref(Cycle())
        gc.collect()
        assert gc.isenabled() and older() and not newer()
    gc.collect()
    assert not older()


def test_what_was_garbage_before_is_not_kept_for_the_run():
    gc.disable()
    try:
        earlier = weakref.ref(Cycle())
        with ExitStack() as run, long_lived(until=run):
            assert not earlier()
    finally:
        gc.enable()


def test_a_later_run_hides_nothing():
    for _ in range(2):
        with ExitStack() as run:
            with long_lived(until=run):
                pass
            hidden = gc.get_freeze_count()
    assert not hidden
