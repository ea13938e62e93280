"""Where megatrain keeps what it can make again, such as tokenised text and compiled code."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "megatrain"
