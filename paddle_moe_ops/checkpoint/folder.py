"""Where a checkpoint's files are: on disk, or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from paddle_moe_ops.checkpoint.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HIDDEN_FOLDER = re.compile(r"(^|/)\.[^/]*/")
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n.*oid sha256:", re.DOTALL)
STAGING = ".incomplete"  # the folder in which `quantize` gathers its files


def expand_home(path: str | os.PathLike[str]) -> Path:
    """As a shell does. `Path.expanduser` would raise for "~name" if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """Whether it has the form of one. A folder of that name still comes first."""
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source))


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_LFS_POINTER.match(file.read(1024)))


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself: "
            "run `git lfs install` and `git lfs pull` in its repository"
        )


class Folder:
    """The files of a checkpoint. Those of a hub id are downloaded one by one, when asked for.

    Attributes:
        commit: the one that all of a hub id's files come from, or None for a folder on disk.
    """

    def __init__(
        self, folder_or_hub_id: str | os.PathLike[str], revision: str | None = None
    ) -> None:
        self.name = os.fspath(folder_or_hub_id)
        self._root = expand_home(self.name)
        self._is_local = self._root.is_dir()
        if self._root.is_file():
            raise CheckpointError(f"{self.name} is a file: give the folder that holds config.json")
        if not (self._is_local or is_hub_id(folder_or_hub_id)):
            raise CheckpointError(f"{self.name} is neither a folder nor a Hugging Face id")
        self.commit: str | None = None
        if not self._is_local:
            # The hub's cache keeps a file in snapshots/<commit>/, so this works offline too.
            config = self._download("config.json", revision, needed=True)
            assert config
            self.commit = config.parent.name
        elif revision is not None:
            raise CheckpointError(f"revision is for a Hugging Face id, but {self.name} is a folder")

    def find(self, file: str, *, needed: bool = False) -> Path | None:
        # An index file may name any path. Symbolic links are allowed, as the hub's cache uses them.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"{self.name} names the file {file!r}, outside its folder")
        if not self._is_local:
            return self._download(file, self.commit, needed)
        path = self._root / file
        return path if path.is_file() else None

    def path(self, file: str) -> Path:
        if path := self.find(file, needed=True):
            return path
        raise CheckpointError(f"{file} is missing from {self.name}{self.why_missing(file)}")

    def why_missing(self, file: str) -> str:
        """The end of a message, or nothing if the folder gives no sign."""
        if (self._root / file).is_symlink():
            return f": {file} is a link to {(self._root / file).readlink()}, which does not exist"
        if (self._root / STAGING).is_dir():
            return f": {STAGING} in it shows that quantize is still running, or was killed"
        return ""

    def files(self) -> list[str]:
        """Relative names, without those in hidden folders such as .git."""
        if self._is_local:
            paths = (path for path in self._root.rglob("*") if path.is_file())
            names = [path.relative_to(self._root).as_posix() for path in paths]
        else:
            from huggingface_hub import model_info

            try:
                listed = model_info(self.name, revision=self.commit).siblings or []
            except Exception as error:  # as in _download
                raise CheckpointError(
                    f"Hugging Face did not list {self.name}: {_in_a_line(error)}"
                ) from error
            names = [file.rfilename for file in listed]
        return sorted(name for name in names if not _HIDDEN_FOLDER.search(name))

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            content = json.loads(path.read_bytes())  # bytes, so that it detects a BOM or UTF-16
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            refuse_lfs_pointer(path)
            if not any(path.read_bytes()[-8:]):
                raise CheckpointError(
                    f"{path} is empty or ends in zeros, as an incomplete download leaves a file"
                ) from error
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content

    def _download(self, file: str, revision: str | None, needed: bool) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file, revision=revision))
        except Exception as error:  # its errors have no common base, and vary with its HTTP client
            # Offline, a file that is absent looks like one that was never fetched.
            if isinstance(error, EntryNotFoundError) and not needed:
                return None
            raise CheckpointError(
                f"{self.name} is not a folder, and Hugging Face did not give its {file}: "
                + _in_a_line(error)
            ) from error


def _in_a_line(error: Exception) -> str:
    return " ".join(str(error).split())
