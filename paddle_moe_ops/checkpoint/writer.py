"""Writing a checkpoint's folder so that a failure, or a crash, leaves nothing that loads."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from paddle_moe_ops.checkpoint.folder import STAGING


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder whose files move to `destination` at the end, or else are removed.

    It lies inside `destination`, which may be a mount point or the current directory, and so
    cannot be replaced by a rename.
    """
    is_new, folder = not destination.exists(), destination / STAGING
    if folder.is_dir() and not (destination / "config.json").exists():
        # It is not removed here, as it may be that of a run that is still going.
        others = any(path != folder for path in destination.iterdir())
        raise FileExistsError(
            f"{folder} is left from a run that was killed, or is still running. If none is, "
            f"delete it{', and the files that it moved up beside it,' * others} and try again"
        )
    if not is_new and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists: give a new or an empty folder")
    folder.mkdir(parents=True)
    moved: list[Path] = []
    try:
        yield folder
        # config.json goes last, since no loader takes a folder without it.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
            moved.append(path.rename(destination / path.name))
    except BaseException:
        for path in reversed(moved):
            path.rename(folder / path.name)
        shutil.rmtree(folder)
        if is_new:
            destination.rmdir()
        raise
    folder.rmdir()


def write_shard(path: Path, tensors: dict[str, NDArray[Any]]) -> None:
    """The arrays must be C-contiguous: safetensors reads their memory, and ignores strides."""
    # safetensors renames a temporary file that only its owner can read. Ours follow the umask.
    path.touch(exist_ok=False)
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})  # which transformers requires
    except SafetensorError as error:  # a full disk too, whose errno is only in the text
        number = re.search(r"os error (\d+)", str(error))
        if number:
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: dict[str, Any]) -> None:
    with path.open("x") as file:
        json.dump(content, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
