"""Every change that megatrain makes to DeepSpeed's objects.

Each goes through `patch` or reads its target first, so it raises if a release of DeepSpeed has dropped the target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatrain.engine.deepspeed import deepspeed


def patch(owner: Any, name: str, value: Any) -> Any:
    """Replace an attribute that must exist, and return its old value."""
    try:
        old = getattr(owner, name)
    except AttributeError as error:
        raise missing(name) from error
    setattr(owner, name, value)
    return old


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for the length of a block."""
    old = patch(owner, name, value)
    try:
        yield
    finally:
        patch(owner, name, old)


def missing(name: str) -> RuntimeError:
    return RuntimeError(
        f"megatrain patches {name}, which DeepSpeed {deepspeed.__version__} lacks; install a version that "
        "megatrain's dependencies allow"
    )
