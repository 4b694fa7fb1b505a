"""Finds the compilers and the sources."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the sources inside the package, a checkout beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
CXX_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden")

CudaVersion = tuple[int, int]
OLDEST_CUDA = (12, 6)


class BuildError(ImportError):
    """The native code could not be built. The message gives the cure."""


def _which(name: str | Path) -> str | None:
    """An absolute path, since the compilers run in the build folder."""
    path = shutil.which(name)
    return str(Path(path).absolute()) if path else None


def find_cxx() -> str | None:
    return _which(os.environ.get("CXX", "g++"))


def cxx() -> str:
    if path := find_cxx():
        return path
    name = os.environ.get("CXX", "g++")
    raise BuildError(f"the C++ compiler {name!r} was not found: install g++, or set CXX")


def nvcc() -> str | None:
    """That of CUDA_HOME if it is set, else the one on PATH or in the usual place."""
    if "CUDA_HOME" in os.environ:
        return _which(Path(os.environ["CUDA_HOME"], "bin", "nvcc"))
    return _which("nvcc") or _which("/usr/local/cuda/bin/nvcc")


def cuda_version(nvcc: str) -> CudaVersion:
    """The version of nvcc's toolkit. Raises unless it can compile the kernels."""
    cure = (
        f"set CUDA_HOME to a toolkit of CUDA {dotted(OLDEST_CUDA)} or later, "
        "or PADDLE_MOE_OPS_ARCHS=none to build for the CPU only"
    )
    release = re.search(r"release (\d+)\.(\d+)", ask(nvcc, "--version"))
    if not release:
        raise BuildError(f"{nvcc} does not answer to --version: {cure}")
    version = int(release[1]), int(release[2])
    if version < OLDEST_CUDA:
        raise BuildError(f"{nvcc} is too old, from CUDA {dotted(version)}: {cure}")
    return version


def dotted(version: CudaVersion) -> str:
    return f"{version[0]}.{version[1]}"


def sources(*patterns: str) -> list[Path]:
    """The files of csrc/ that match, without hidden ones such as an editor's."""
    found = {path for pattern in patterns for path in CSRC.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith("."))


def run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise BuildError(f"{' '.join(map(str, command))}\nfailed:\n{done.stderr[-4000:]}")
    sys.stderr.write(done.stderr)


def ask(*command: str) -> str:
    """What the program prints: nothing, if it is absent or fails."""
    environment = os.environ | {"LC_ALL": "C"}  # g++ translates its --version, which is in keys
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60, env=environment
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
