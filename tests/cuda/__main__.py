"""Runs a command on the null CUDA runtime, which it first sets up in $NULL_CUDA_HOME, or else in build/null-cuda.

python -m tests.cuda megatrain pretrain ...
python -m tests.cuda torchrun --standalone --nproc-per-node 2 -m megatrain pretrain ...
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TORCH = version("torch").partition("+")[0]
HOME = Path(os.environ.get("NULL_CUDA_HOME") or ROOT / "build" / "null-cuda").resolve()
PACKAGES = HOME / f"torch-{TORCH}"
TOOLKIT = PACKAGES / "nvidia" / "cu13"
LIBRARIES = HOME / "lib"
RUNTIME = LIBRARIES / "libcuda.so.1"
CAPABILITIES = {"h100": "9.0", "a100": "8.0"}


def install_torch():
    """Install the CUDA build of this environment's torch, and `nvcc`, beside the environment."""
    if PACKAGES.exists():
        return
    draft = PACKAGES.with_name("draft")  # so that an interrupted download is not taken for a whole one
    shutil.rmtree(draft, ignore_errors=True)
    wanted = [f"torch==={TORCH}", "cuda-toolkit[cccl,nvcc]"]  # `===` passes over a +cpu build
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, "--target", draft, *wanted], check=True)
    draft.rename(PACKAGES)


def build_runtime():
    sources = list((HERE / "runtime").iterdir())
    if RUNTIME.exists() and RUNTIME.stat().st_mtime > max(source.stat().st_mtime for source in sources):
        return
    LIBRARIES.mkdir(exist_ok=True)
    options = ["-O1", "-Wall", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{RUNTIME.name}"]
    headers = [f"-I{TOOLKIT}/include", f"-I{PACKAGES}/nvidia/nccl/include"]
    draft = LIBRARIES / "draft"  # a process that is running keeps the old file
    subprocess.run(["gcc", *options, *headers, *HERE.glob("runtime/*.c"), "-o", draft], check=True)
    draft.rename(RUNTIME)
    for library in [RUNTIME, *TOOLKIT.glob("lib/lib*.so.*")]:  # a linker looks for them without their versions
        link = LIBRARIES / f"{library.name.partition('.')[0]}.so"
        link.unlink(missing_ok=True)
        link.symlink_to(library)


def environment(options, mail):
    def ahead_of(name, *folders):
        return {name: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(name)])))}

    return {
        **os.environ,
        **ahead_of("PATH", sysconfig.get_path("scripts")),
        **ahead_of("PYTHONPATH", HERE / "startup", PACKAGES, ROOT),
        **ahead_of("LIBRARY_PATH", LIBRARIES),
        **ahead_of("LD_PRELOAD", RUNTIME),
        "NULL_CUDA_CARDS": str(options.cards),
        "NULL_CUDA_CAPABILITY": CAPABILITIES[options.gpu].replace(".", ""),
        "NULL_CUDA_HOLLOW": str(int(options.hollow)),
        "NULL_CUDA_MAIL": mail,
        "CUDA_HOME": str(TOOLKIT),
        "TORCH_CUDA_ARCH_LIST": CAPABILITIES[options.gpu],
        "TRITON_LIBCUDA_PATH": str(LIBRARIES),
        # What is built or tuned for a null card must never reach a real one.
        "XDG_CACHE_HOME": str(HOME / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(HOME / "cache" / "inductor"),
        "TRITON_CACHE_DIR": str(HOME / "cache" / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda", description=__doc__.partition("\n")[0])
    parser.add_argument("--gpu", choices=CAPABILITIES, default="h100", help="the card that torch is told of")
    parser.add_argument("--cards", type=int, default=2, help="how many of them")
    parser.add_argument(
        "--hollow",
        action="store_true",
        help="give no values to large tensors or to compiled code, so that a model of full size fits and the "
        "allocator's peak and the count of launches are a real run's",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="with none, it only sets up")
    options = parser.parse_args()
    install_torch()
    build_runtime()
    with tempfile.TemporaryDirectory(prefix="null-nccl-") as mail:
        return subprocess.call(options.command, env=environment(options, mail)) if options.command else 0


if __name__ == "__main__":
    sys.exit(main())
