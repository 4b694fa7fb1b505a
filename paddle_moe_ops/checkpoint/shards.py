"""Tensors of safetensors files, by memory map.

The safetensors package cannot give float8 or bfloat16 without PyTorch, so this knows the format:
8 bytes of header length, the JSON header, then the data.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
BFLOAT16_BITS = np.dtype(np.uint16)  # which is also how Paddle takes bfloat16 from NumPy
_STORAGE: dict[str, np.dtype[Any]] = {
    "U8": np.dtype(np.uint8),
    "F8_E4M3": np.dtype(np.uint8),
    "BF16": BFLOAT16_BITS,
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
FLOATS = ("F32", "BF16", "F16")
_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    """A tensor of any dtype."""

    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def as_float32(floats: NDArray[Any]) -> NDArray[np.float32]:
    if floats.dtype == BFLOAT16_BITS:
        return np.asarray(floats.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return floats.astype(np.float32)


def largest_magnitude(name: str, floats: NDArray[Any]) -> np.float32:
    """Refuses NaN and infinity."""
    # Without its sign a float orders like its bits, with NaN on top. Read as signed integers the
    # positive floats win, and as unsigned the negative: two passes, and no copy.
    signed, unsigned = (floats.view(f"{kind}{floats.itemsize}") for kind in "iu")
    magnitude = np.iinfo(signed.dtype).max
    bits = max(int(signed.max()) & magnitude, int(unsigned.max()) & magnitude)
    largest = np.float32(as_float32(np.array(bits, unsigned.dtype).view(floats.dtype)))
    if not np.isfinite(largest):
        raise CheckpointError(f"{name} holds NaN or infinity")
    return largest


class Shard:
    """One file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                start = 8 + int.from_bytes(file.read(8), "little")
                fits = start <= min(path.stat().st_size, _MAX_HEADER)
                self._header = dict(json.loads(file.read(start - 8) if fits else b""))
            self._data = np.asarray(np.memmap(path, np.uint8, mode="r"))[start:]
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is truncated, or is no safetensors file") from error
        self._header.pop(_METADATA, None)
        self._require_whole()

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def entry(self, name: str) -> Entry:
        if name not in self._header:
            raise CheckpointError(f"{name} is missing from {self.path}")
        try:
            entry = self._header[name]
            dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            numbers = (*shape, begin, end, end - begin)
            if type(dtype) is not str or not all(type(n) is int and n >= 0 for n in numbers):
                raise ValueError(entry)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self.path} has a damaged header entry for {name}") from error
        if dtype in _STORAGE and end - begin != math.prod(shape) * _STORAGE[dtype].itemsize:
            raise CheckpointError(f"{self.path} gives {name} {end - begin} bytes for shape {shape}")
        return Entry(dtype, tuple(shape), self._data[begin:end])

    def _require_whole(self) -> None:
        """Bytes lost or gained anywhere displace all later tensors, and only the size shows it."""
        try:
            ends = (entry["data_offsets"][1] for entry in self._header.values())
            missing = max(ends, default=0) - len(self._data)
        except (LookupError, TypeError) as error:
            raise CheckpointError(f"{self.path} has a damaged header") from error
        if missing > 0:
            raise CheckpointError(f"{self.path} is truncated: it lacks {missing} bytes")
        if missing:
            raise CheckpointError(f"{self.path} is damaged: it has {-missing} bytes too many")


def write_shard(path: Path, entries: Mapping[str, Entry]) -> None:
    # Wide elements first, behind a header padded to 8 bytes: so every tensor is aligned.
    order = sorted(entries, key=lambda name: -math.gcd(len(entries[name].data), 8))
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}  # transformers insists
    offset = 0
    for name in order:
        dtype, shape, data = entries[name]
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(entries[name].data.data for name in order)
        file.flush()
        os.fsync(file.fileno())


class Shards:
    """All of a checkpoint's tensors. A shard is opened when one of its tensors is first read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: dict[str, Shard] = {}
        if folder.find(INDEX):
            files = folder.read_json(INDEX).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
                raise CheckpointError(f"{INDEX} of {folder.name} has no valid weight_map")
            if SINGLE_FILE not in files.values() and folder.find(SINGLE_FILE):
                raise CheckpointError(
                    f"{folder.name} has both {SINGLE_FILE} and an index of other files, and "
                    "loaders differ in which they read: remove the stale one"
                )
            self._file_of: dict[str, str] = files
        elif folder.find(SINGLE_FILE):
            self._file_of = dict.fromkeys(self._shard(SINGLE_FILE), SINGLE_FILE)
        else:
            raise CheckpointError(
                f"{folder.name} has neither {SINGLE_FILE} nor {INDEX}; pickled weights are not read"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)

    def by_file(self) -> dict[str, list[str]]:
        """The names of the tensors in each file."""
        files: dict[str, list[str]] = {}
        for name, file in self._file_of.items():
            files.setdefault(file, []).append(name)
        return dict(sorted(files.items()))

    def unlisted(self, file: str) -> dict[str, Entry]:
        """The tensors of a shard that the index leaves out. transformers reads them too."""
        shard = self._shard(file)
        return {name: shard.entry(name) for name in shard if name not in self}

    def close(self) -> None:
        """Unmap the files, once no view of them is left. Reading maps them again."""
        self._open.clear()

    def entry(self, name: str) -> Entry:
        if name not in self:
            raise CheckpointError(f"{name} is missing from {self._folder.name}")
        return self._shard(self._file_of[name]).entry(name)

    def dtype(self, name: str) -> str:
        return self.entry(name).dtype

    def read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        """A read-only view of the file. Axes of size 1 may be present or not."""
        entry = self.entry(name)
        if entry.dtype not in dtypes:
            raise CheckpointError(f"{name} must be {' or '.join(dtypes)}, but is {entry.dtype}")
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(
                f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}"
            )
        return entry.data.view(_STORAGE[entry.dtype]).reshape(shape)

    def read_float32(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """A copy. Refuses NaN and infinity."""
        floats = self.read(name, FLOATS, shape)
        largest_magnitude(name, floats)
        return as_float32(floats)

    def _shard(self, file: str) -> Shard:
        if file not in self._open:
            self._open[file] = Shard(self._folder.path(file))
        return self._open[file]
