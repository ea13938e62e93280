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
HOME = Path(os.environ.get("NULL_CUDA_HOME") or ROOT / "build" / "null-cuda").resolve()
CAPABILITIES = {"h100": "9.0", "a100": "8.0"}


class Installation:
    """A CUDA build of torch, with `nvcc` and the runtime. It lies beside the environment, and goes ahead of it."""

    def __init__(self, release):
        self.release = release
        self.packages = HOME / f"torch-{release}"
        self.toolkit = self.packages / "nvidia" / "cu13"
        self.libraries = HOME / f"lib-{release}"
        self.runtime = self.libraries / "libcuda.so.1"

    def install_torch(self):
        if self.packages.exists():
            return
        draft = HOME / "draft"  # so that an interrupted download is not taken for a whole one
        shutil.rmtree(draft, ignore_errors=True)
        wanted = [f"torch==={self.release}", "cuda-toolkit[cccl,nvcc]"]  # `===` passes over a +cpu build
        wanted += [f"fsspec=={version('fsspec')}"]  # which s3fs and datasets pin
        subprocess.run([sys.executable, "-m", "pip", "install", "--no-compile", "--target", draft, *wanted], check=True)
        draft.rename(self.packages)

    def build_runtime(self):
        changed = max(source.stat().st_mtime for source in (HERE / "runtime").iterdir())
        if self.runtime.exists() and self.runtime.stat().st_mtime > changed:
            return
        self.libraries.mkdir(exist_ok=True)
        options = ["-O1", "-Wall", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{self.runtime.name}"]
        headers = [f"-I{self.toolkit}/include", f"-I{self.packages}/nvidia/nccl/include"]
        draft = self.libraries / "draft"  # a process that is running keeps the old file
        subprocess.run(["gcc", *options, *headers, *HERE.glob("runtime/*.c"), "-o", draft], check=True)
        draft.rename(self.runtime)
        for library in [self.runtime, *self.toolkit.glob("lib/lib*.so.*")]:  # a linker omits their versions
            link = self.libraries / f"{library.name.partition('.')[0]}.so"
            link.unlink(missing_ok=True)
            link.symlink_to(library)


def environment(installation, options, mail):
    def ahead_of(name, *folders):
        return {name: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(name)])))}

    return {
        **os.environ,
        **ahead_of("PATH", sysconfig.get_path("scripts")),
        **ahead_of("PYTHONPATH", HERE / "startup", installation.packages, ROOT),
        **ahead_of("LIBRARY_PATH", installation.libraries),
        **ahead_of("LD_PRELOAD", installation.runtime),
        "NULL_CUDA_CARDS": str(options.cards),
        "NULL_CUDA_CAPABILITY": CAPABILITIES[options.gpu].replace(".", ""),
        "NULL_CUDA_HOLLOW": str(int(options.hollow)),
        "NULL_CUDA_MAIL": mail,
        "CUDA_HOME": str(installation.toolkit),
        "TORCH_CUDA_ARCH_LIST": CAPABILITIES[options.gpu],
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or the allocator asks NVML, which is not here
        "TRITON_LIBCUDA_PATH": str(installation.libraries),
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
        "--torch", default=version("torch").partition("+")[0], help="a release, if not this environment's"
    )
    parser.add_argument(
        "--hollow",
        action="store_true",
        help="give no values to large tensors or to compiled code, so that a model of full size fits and the "
        "allocator's peak and the count of launches are a real run's",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="with none, it only sets up")
    options = parser.parse_args()
    installation = Installation(options.torch)
    installation.install_torch()
    installation.build_runtime()
    with tempfile.TemporaryDirectory(prefix="null-nccl-") as mail:
        variables = environment(installation, options, mail)
        return subprocess.call(options.command, env=variables) if options.command else 0


if __name__ == "__main__":
    sys.exit(main())
