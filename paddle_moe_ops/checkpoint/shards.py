"""Tensors of safetensors files, by memory map.

The safetensors package cannot give float8 or bfloat16 without PyTorch, so this reads the format.
"""

import json
import math
from pathlib import Path
from typing import Any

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


class Shard:
    """One file: 8 bytes of header length, the JSON header, then the data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            try:
                self.header = dict(json.loads(file.read(start - 8) if start <= size else b""))
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"{path} is truncated, or is no safetensors file") from error
        self._data = np.memmap(path, np.uint8, mode="r")[start:]

    def read(self, name: str, dtypes: tuple[str, ...]) -> NDArray[Any]:
        if name not in self.header:
            raise CheckpointError(f"{name} is missing from {self.path}")
        try:
            entry = self.header[name]
            dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
                raise ValueError(entry)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self.path} has a damaged header entry for {name}") from error
        if dtype not in dtypes:
            raise CheckpointError(f"{name} must be {' or '.join(dtypes)}, but is {dtype}")
        if end - begin != math.prod(shape) * _STORAGE[dtype].itemsize:
            raise CheckpointError(f"{self.path} gives {name} {end - begin} bytes for shape {shape}")
        if end > len(self._data):
            raise CheckpointError(f"{self.path} is truncated: {name} runs past its end")
        return np.frombuffer(self._data[begin:end], _STORAGE[dtype]).reshape(shape)


class Shards:
    """All of a checkpoint's tensors. A shard is opened when one of its tensors is first read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: dict[str, Shard] = {}
        if folder.find(INDEX):
            files = folder.read_json(INDEX).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
                raise CheckpointError(f"{INDEX} of {folder.name} has no valid weight_map")
            self._file_of = files
        else:
            self._file_of = dict.fromkeys(self._shard(SINGLE_FILE).header, SINGLE_FILE)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        """A read-only view of the file. Axes of size 1 may be present or not."""
        if name not in self:
            raise CheckpointError(f"{name} is missing from {self._folder.name}")
        tensor = self._shard(self._file_of[name]).read(name, dtypes)
        if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            raise CheckpointError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor.reshape(shape)

    def read_float32(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        tensor = self.read(name, FLOATS, shape)
        if tensor.dtype == BFLOAT16_BITS:
            return np.asarray(tensor.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return tensor.astype(np.float32)

    def _shard(self, file: str) -> Shard:
        if file not in self._open:
            self._open[file] = Shard(self._folder.path(file))
        return self._open[file]
