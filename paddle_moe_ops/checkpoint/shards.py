"""Tensors of safetensors files, by memory map.

A file is 8 bytes of header length, the JSON header, then the data. The safetensors package writes
ours, but does not read them, for three reasons. For NumPy it copies each tensor and gives out no
offsets, while a rank needs views, so as to touch only its share. It cannot give float8 to NumPy.
And it has one message for a file that is too short or too long.
"""

import json
import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._arrays import FLOAT_TYPES
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder, refuse_lfs_pointer
from paddle_moe_ops.checkpoint.zeros import Region, ZeroRuns, regions_of

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
# By the format's names. It also has floats of 4 and 6 bits, which share bytes as no array's do.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
}
FLOATS = ("F32", "BF16", "F16")
_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    """A tensor of any dtype, as its bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    def array(self) -> NDArray[Any]:
        """A read-only view of the file."""
        if self.dtype not in _DTYPES:
            raise CheckpointError(f"{self.name} has the dtype {self.dtype!r}, which cannot be read")
        return np.reshape(self.data.view(_DTYPES[self.dtype]), self.shape)


def require_indices(name: str, indices: NDArray[Any], experts: int) -> None:
    if len(bad := np.argwhere((indices < 0) | (indices >= experts))):
        raise CheckpointError(
            f"{name} names expert {indices[tuple(bad[0])]} at {bad[0].tolist()}, "
            f"but there are {experts}"
        )


def largest_magnitude(name: str, floats: NDArray[Any]) -> np.float32:
    """Refuses NaN and infinity."""
    assert floats.dtype in FLOAT_TYPES, floats.dtype
    # Magnitudes order like their bits, with NaN highest. The largest signed integer is thus the
    # largest positive float, and the largest unsigned one the most negative. Unlike `abs(x).max()`,
    # this needs no copy and no 16-bit arithmetic.
    signed, unsigned = (floats.view(f"{kind}{floats.itemsize}") for kind in "iu")
    magnitude = np.iinfo(signed.dtype).max
    bits = max(int(signed.max()) & magnitude, int(unsigned.max()) & magnitude)
    largest = np.float32(np.array(bits, unsigned.dtype).view(floats.dtype).item())
    if not np.isfinite(largest):
        raise CheckpointError(f"{name} holds NaN or infinity")
    return largest


def _version_of(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class Shard:
    """One file. Its header is parsed once, and its data is mapped whenever it is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: NDArray[np.uint8] | None = None
        try:
            with path.open("rb") as file:
                self._version = _version_of(file)
                self._start = 8 + int.from_bytes(file.read(8), "little")
                fits = self._start <= min(path.stat().st_size, _MAX_HEADER)
                text = file.read(self._start - 8) if fits else b""
            self._header = dict(json.loads(text))
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (TypeError, ValueError, RecursionError) as error:
            refuse_lfs_pointer(path)
            if fits and not any(text[-8:]):
                raise self._unwritten("its header") from error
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
        if dtype in _DTYPES and end - begin != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
            raise CheckpointError(f"{self.path} gives {name} {end - begin} bytes for shape {shape}")
        return Entry(name, dtype, tuple(shape), self._data[begin:end])

    def require_end_written(self) -> None:
        """Refuses a file whose download stopped. Its header still lists its tensors truly."""
        self._require_written(len(self._data) - 1)

    def require_written(self, name: str) -> None:
        """Refuses a tensor that a download in several parts left unfinished, or did not reach."""
        entry = self.entry(name)
        if len(entry.shape) > 1:
            for region in self._regions_of(entry):
                self._require_written(region.end - 1)

    def unmap(self) -> None:
        self._mapped = None

    @property
    def _data(self) -> NDArray[np.uint8]:
        if self._mapped is None:
            try:
                with self.path.open("rb") as file:
                    if _version_of(file) != self._version:
                        raise CheckpointError(f"{self.path} changed while it was being read")
                    self._mapped = np.asarray(np.memmap(file, np.uint8, mode="r"))[self._start :]
            except OSError as error:
                raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from error
        return self._mapped

    def _regions_of(self, entry: Entry) -> list[Region]:
        return regions_of(entry.name, entry.shape, *self._header[entry.name]["data_offsets"])

    @cached_property
    def _zero_runs(self) -> ZeroRuns:
        return ZeroRuns(region for name in self for region in self._regions_of(self.entry(name)))

    def _require_written(self, last: int) -> None:
        """Looks further only if the bytes up to `last` are zeros, which is rare."""
        data = self._data
        if last < 0 or data[last] or data[max(last - 7, 0) : last].any():
            return
        if run := self._zero_runs.unwritten(data, last):
            end = "to its end" if run.stop == len(data) else f"to {self._start + run.stop}"
            raise self._unwritten(f"byte {self._start + run.start} {end}")

    def _unwritten(self, where: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} has only zeros from {where}, as an incomplete download leaves a file: "
            "download it again"
        )

    def _require_whole(self) -> None:
        """Checks the file's size, the only sign that lost or added bytes have shifted tensors."""
        try:
            ends = (entry["data_offsets"][1] for entry in self._header.values())
            missing = max(ends, default=0) - len(self._data)
        except (LookupError, TypeError) as error:
            raise CheckpointError(f"{self.path} has a damaged header") from error
        if missing > 0:
            raise CheckpointError(f"{self.path} is truncated: it lacks {missing} bytes")
        if missing:
            raise CheckpointError(f"{self.path} is damaged: it has {-missing} bytes too many")


class Shards:
    """All of a checkpoint's tensors. A shard is opened when one of its tensors is first read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parsed: dict[str, Shard] = {}
        self._used: set[Shard] = set()  # since `close`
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
            why = folder.why_missing(SINGLE_FILE) or folder.why_missing(INDEX)
            raise CheckpointError(
                f"{folder.name} has neither {SINGLE_FILE} nor {INDEX}"
                + (why or "; pickled weights are not read")
            )

    def __contains__(self, name: object) -> bool:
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

    def unlisted(self, file: str) -> list[Entry]:
        """The tensors of a shard that the index leaves out. transformers reads them too."""
        shard = self._shard(file)
        return [shard.entry(name) for name in shard if name not in self]

    def close(self) -> None:
        """Let go of the files. Each is unmapped with its last view, and a read maps it again."""
        while self._used:
            self._used.pop().unmap()

    def entry(self, name: str) -> Entry:
        if name not in self:
            raise CheckpointError(f"{name} is missing from {self._folder.name}")
        shard = self._shard(self._file_of[name])
        shard.require_end_written()
        return shard.entry(name)

    def dtype(self, name: str) -> str:
        return self.entry(name).dtype

    def array(self, name: str) -> NDArray[Any]:
        """A read-only view of the file, of any dtype and shape."""
        array = self.entry(name).array()
        self._shard(self._file_of[name]).require_written(name)
        return array

    def read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        """A read-only view of the file. Axes of size 1 may be present or not."""
        entry = self.entry(name)
        if entry.dtype not in dtypes:
            raise CheckpointError(f"{name} must be {' or '.join(dtypes)}, but is {entry.dtype}")
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(
                f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}"
            )
        return self.array(name).reshape(shape)

    def read_float32(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """A copy. Refuses NaN and infinity."""
        floats = self.read(name, FLOATS, shape)
        largest_magnitude(name, floats)
        return floats.astype(np.float32)

    def _shard(self, file: str) -> Shard:
        if file not in self._parsed:
            self._parsed[file] = Shard(self._folder.path(file))
        self._used.add(shard := self._parsed[file])
        return shard
