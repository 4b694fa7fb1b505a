"""The build cache: finished libraries by their content key, and Ninja's folders for the misses.

    <name>-<key of sources and settings>-<key of compilers>.so      with a checksum at its end
    build/<name>-<key of checkout, settings and compilers>/         copies of the sources; objects

A hit only reads, and takes no lock. A miss compiles copies of the very bytes that were hashed, and
a copy is written only when its contents differ. So neither an edit during the build nor the
originals' mtimes, which tar, rsync and pip may set to anything, can put stale code under a new key.
"""

import fcntl
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from paddle_moe_ops._build import compiler, progress
from paddle_moe_ops._build.recipe import Recipe

_CHECKSUM_BYTES = 4


def cache_folder() -> Path:
    if folder := os.environ.get("PADDLE_MOE_OPS_CACHE"):
        return Path(folder).expanduser().resolve()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "paddle_moe_ops").resolve()


def staged(source: Path) -> Path:
    """Where a build folder has its copy of a source: csrc/cpu/rope.cc, as errors then name it."""
    inside = source.is_relative_to(compiler.CSRC)
    return Path("csrc", source.relative_to(compiler.CSRC) if inside else source.name)


def cached(
    name: str,
    recipe: Callable[[], Recipe],
    *,
    inputs: Iterable[Path],
    settings: object,
    compilers: Sequence[str | None],
    suffix: str = ".so",
    note: str = "",
) -> Path:
    """The cache's library for these inputs. Of the processes that miss it at once, one builds it.

    `inputs` are the sources and all that they may include. `settings` is whatever else decides the
    result, free of this machine's paths. `compilers` has None for one that is not installed.
    """
    contents = {staged(path): path.read_bytes() for path in inputs}
    versions = [compiler.ask(program, "--version") for program in compilers if program]
    hashes = {str(path): hashlib.sha256(data).digest() for path, data in contents.items()}
    stem = f"{name}-{_key(hashes, settings)}"
    target = cache_folder() / f"{stem}-{_key(versions)[:8]}{suffix}"
    # An image may carry a cache but no compiler. Then any compiler's work will do.
    candidates = [target] if all(compilers) else sorted(target.parent.glob(f"{stem}-*{suffix}"))
    if found := next(filter(_is_intact, candidates), None):
        return found

    steps = recipe()
    folder = target.parent / "build" / f"{name}-{_key(compiler.CSRC, settings, versions)}"
    try:
        with _locked(folder) as lock:
            if _is_intact(target):
                return target
            if target.exists():
                progress.say(f"{target} is damaged")
                shutil.rmtree(folder, ignore_errors=True)  # its objects may have suffered too
            progress.say(f"compiling {target.name}{note}")
            _stage(contents, folder)
            # Ninja inherits the lock, in case it outlives a process that is killed.
            _publish(steps.run(folder, pass_fds=[lock]), target)
    except OSError as error:
        raise compiler.BuildError(
            f"cannot write to the build cache {target.parent} ({error.strerror}): "
            "set PADDLE_MOE_OPS_CACHE to a folder that you can write to"
        ) from error
    return target


def _key(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        with progress.heartbeat("waiting for another process's build"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()
        fcntl.flock(lock, fcntl.LOCK_UN)  # also for a compiler's daemon that has inherited it


def _stage(contents: Mapping[Path, bytes], folder: Path) -> None:
    for copy in list(folder.glob("csrc/**/*")):
        if copy.is_file() and contents.get(copy.relative_to(folder)) != copy.read_bytes():
            copy.unlink()
    for path, data in contents.items():
        if not (copy := folder / path).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, 1).to_bytes(_CHECKSUM_BYTES, "little")  # from 1, or zeros would pass


def _publish(linked: Path, target: Path) -> None:
    """One rename, so no reader sees half a file, and a library that is mapped is never written.

    The loader ignores what follows the ELF data. The checksum is there because a damaged library
    may load, and then end the process with SIGBUS or compute wrongly.
    """
    unfinished = linked.replace(linked.with_suffix(".tmp"))  # so that Ninja always links afresh
    checksum = _checksum(unfinished.read_bytes())
    with unfinished.open("ab") as file:
        file.write(checksum)
    unfinished.replace(target)


def _is_intact(library: Path) -> bool:
    try:
        data = memoryview(library.read_bytes())
    except OSError:
        return False
    return data[-_CHECKSUM_BYTES:] == _checksum(data[:-_CHECKSUM_BYTES])
