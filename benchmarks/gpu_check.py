"""All that a GPU must confirm, in parts of under 10 minutes, with one report. With no GPU, each part runs small.

    python benchmarks/gpu_check.py [PART ...] [--folder runs/gpu-check]

A part replaces its own section of report.md, and leaves those of the others. The exit code is 1 if a part fails.
"""

import argparse
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from megatrain.utils import hardware

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 570
_LINES_IN_THE_REPORT = 60

_VERIFY = "-m megatrain verify --data-path docs/architecture.md --split 1 --preset llama-tiny"
_SPEED = "benchmarks/speed.py --apart --models"
_TRAINER, _LOOP = "--peers 'Trainer, compiled'", "--peers 'plain loop, compiled'"
# The arguments of Python on a GPU, and on a CPU.
PARTS = {
    "machine": ("-m megatrain doctor", "-m megatrain doctor"),
    "tests": ("-m pytest -q -m gpu", "-m pytest -q tests/engine/test_gpu_path.py tests/engine/test_fake_cuda.py"),
    "verify": (_VERIFY, f"{_VERIFY} --zero-stages 1 --iterations 2"),
    "verify-bf16": (f"{_VERIFY} --bf16 --compile", f"{_VERIFY} --bf16 --zero-stages 3 --ranks 1 --iterations 2"),
    "speed-124m": (
        f"{_SPEED} gpt2 --steps 20 --peers 'Trainer, defaults' 'Trainer, compiled' 'plain loop, compiled'",
        f"{_SPEED} tiny --steps 1 --peers 'Trainer, defaults'",
    ),
    # In fp32, as the Trainer has it by default, this batch does not fit 80 GB.
    "speed-1.3b": (f"{_SPEED} gpt-1.3b --steps 20 {_TRAINER}", f"{_SPEED} tiny --steps 1 {_TRAINER}"),
    "speed-1.3b-loop": (f"{_SPEED} gpt-1.3b --steps 20 {_LOOP}", f"{_SPEED} tiny --steps 1 {_LOOP}"),
    "memory": ("benchmarks/memory.py --gpu", "benchmarks/memory.py --small"),
}


def run_part(arguments: str, log: Path) -> str:
    """Run Python with these arguments, and return the verdict."""
    with log.open("w") as output:
        command = [sys.executable, "-u", *shlex.split(arguments)]
        process = psutil.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        return f"FAILED with exit code {code}" if (code := process.wait(LIMIT_SECONDS)) else "passed"
    except psutil.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:  # which would hold the GPU's memory
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        return "FAILED to finish in time"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}. Default: all")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs" / "gpu-check")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - PARTS.keys():
        parser.error(f"{unknown.pop()} is no part; choose among {', '.join(PARTS)}")
    has_gpu = torch.cuda.is_available()
    where = hardware.describe(torch.device("cuda")) if has_gpu else "a CPU, small, which confirms nothing of a GPU"
    flags.folder.mkdir(parents=True, exist_ok=True)
    report = flags.folder / "report.md"
    verdicts = []
    for part in flags.parts or PARTS:
        arguments = PARTS[part][0 if has_gpu else 1]
        log = flags.folder / f"{part}.log"
        started = time.monotonic()
        verdicts.append(run_part(arguments, log))
        summary = f"{verdicts[-1]} after {time.monotonic() - started:.0f} s, on {where}"
        print(f"{part}: {summary}", flush=True)
        end = "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_IN_THE_REPORT:])
        section = f"{time.strftime('%Y-%m-%d %H:%M')}: {summary}. All its output is in {log.name}."
        log.with_suffix(".txt").write_text(f"{section}\n\n```\n$ python {arguments}\n{end}\n```\n")
        report.write_text("# GPU check\n" + "".join(_section(name, flags.folder) for name in PARTS))
    print(f"the report is {report}")
    return int(set(verdicts) != {"passed"})


def _section(part: str, folder: Path) -> str:
    file = folder / f"{part}.txt"
    return f"\n## {part}\n\n" + (file.read_text() if file.exists() else "Not run.\n")


if __name__ == "__main__":
    sys.exit(main())
