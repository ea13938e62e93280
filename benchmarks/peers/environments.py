"""Installs each peer into an environment of its own, with this environment's version of torch."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from megatrain.storage.caches import cache_folder

REQUIREMENTS = {
    "litgpt": ["litgpt==0.5.13"],
    "trl": ["trl==1.20.0", "peft==0.22.0"],
    "torchtitan": ["torchtitan==0.4.0", "tokenizers==0.23.3"],
    "liger": ["liger-kernel==0.8.7", *(f"{name}=={version(name)}" for name in ["transformers", "accelerate"])],
}
_TORCHTITANS_TORCH = "2.15"


def command_of(script: str, environment: str | None, **job: Any) -> list[str]:
    """Return the command that runs a peer's side of a benchmark, in its `environment` or else in this one."""
    python = _python_of(environment) if environment else sys.executable
    return [str(python), str(Path(__file__).parent / f"run_{script}.py"), json.dumps(job, default=str)]


def _python_of(peer: str) -> Path:
    """Install the peer at its first use."""
    if peer == "torchtitan" and torch.__version__ < _TORCHTITANS_TORCH:
        sys.exit(f"torchtitan needs torch {_TORCHTITANS_TORCH} or newer, and this is {torch.__version__}")
    requirements = [f"torch=={version('torch').partition('+')[0]}", *REQUIREMENTS[peer]]
    folder = cache_folder() / "peers" / peer
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists() or installed.read_text().split() != requirements:
        print(f"installing {' '.join(requirements)} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements], check=True)
        installed.write_text(" ".join(requirements))
    return python
