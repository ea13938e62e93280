"""Where ranks leave word for each other when collectives no longer work."""

import json
import time
import uuid
from typing import Any

import torch.distributed as dist

from megatrain.distributed.ranks import Ranks


class StatusStore:
    """Keys in the store that the ranks met through. It may have died with its host: then it looks empty."""

    def __init__(self, ranks: Ranks) -> None:
        store = dist.distributed_c10d._get_default_store() if ranks.size > 1 else dist.HashStore()
        self._store = dist.PrefixStore(f"megatrain/{ranks.share(uuid.uuid4().hex)}", store)
        self._is_gone = False

    def post(self, key: str, value: Any) -> None:
        """The first value for a key stands."""
        self._call("compare_set", key, "", json.dumps(value))

    def replace(self, key: str, value: Any) -> None:
        self._call("set", key, json.dumps(value))

    def read(self, key: str) -> Any:
        found = self._call("check", [key]) and self._call("get", key)
        return json.loads(found) if found else None

    def await_all(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._call("check", keys) is False and time.monotonic() < deadline:
            time.sleep(0.05)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return None if self._is_gone else getattr(self._store, method)(*arguments)
        except RuntimeError:
            self._is_gone = True  # torch prints a long warning at each failed call
            return None
