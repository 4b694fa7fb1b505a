"""Runs the compilers, and caches what they make under a hash of all that went in."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the sources inside the package, a checkout beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
CXX_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden")


class BuildError(ImportError):
    """The native code could not be built. The message gives the cure."""


def cxx() -> str:
    name = os.environ.get("CXX", "g++")
    if path := shutil.which(name):
        return path
    raise BuildError(f"the C++ compiler {name!r} was not found: install g++, or set CXX")


def nvcc() -> str | None:
    """That of CUDA_HOME if it is set, else the one on PATH or in the usual place."""
    if "CUDA_HOME" in os.environ:
        return shutil.which(Path(os.environ["CUDA_HOME"], "bin", "nvcc").as_posix())
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def sources(*patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in CSRC.glob(pattern)})


def fingerprint(files: Iterable[Path], *settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for path in files:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    if folder := os.environ.get("PADDLE_MOE_OPS_CACHE"):
        return Path(folder).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_moe_ops"


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """The cache's file `name`. Of all the processes that miss it at once, one calls `make`."""
    target = cache_folder() / name
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = (target.parent / "lock").open("w")
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache {target.parent} ({error.strerror}): "
            "set PADDLE_MOE_OPS_CACHE to a folder that you can write to"
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            print(f"paddle_moe_ops: compiling {name}, once", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                make(Path(scratch, name))
                Path(scratch, name).replace(target)
    return target


def run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise BuildError(f"{' '.join(map(str, command))}\nfailed:\n{done.stderr[-4000:]}")
    sys.stderr.write(done.stderr)


def ask(*command: str) -> str:
    """What the program prints: nothing, if it is absent or fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def compile_all(jobs: Sequence[tuple[Path, Sequence[str]]], folder: Path) -> list[Path]:
    """Compile each source with its command, in parallel, and return the object files."""

    def compile_one(job: tuple[Path, Sequence[str]]) -> Path:
        source, command = job
        target = folder / f"{source.parent.name}-{source.stem}.o"
        run(*command, f"-I{CSRC}", "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_one, jobs))
