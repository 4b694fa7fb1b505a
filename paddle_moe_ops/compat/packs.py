"""The packs of weights that callers keep in FlashInfer's layout.

A pack belongs to its source's memory, since callers make new views on every call. It never moves
while that memory lives, because captured graphs hold its address.

Paddle counts most changes in place, and each count repacks here. It does not count `set_value` or
`copy_`, and a graph's replay runs no Python, so every GEMM also has the device compare a sample of
each row with the pack (`NTile::sample` in csrc/formats/repack.h), or on request all of it.
"""

import gc
import math
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.compat.layouts import Operand
from paddle_moe_ops.functional._arguments import require_type

Key = tuple[int, ...]


@dataclass
class Pack:
    tiles: Tensor
    ones: Tensor  # the default alpha
    memories: list[Any]  # of the codes and of the scales
    versions: list[int] | None


_packs: dict[Key, Pack] = {}
_packing = threading.Lock()  # Dropping takes no lock: a finalizer may run under it.
_compares_everything = False


def _drop_freed() -> None:
    for key, pack in _packs.copy().items():
        if any(memory.is_freed() for memory in pack.memories):
            _packs.pop(key, None)


def _drop_if_last(key: Key, memory: Any) -> None:
    """Runs as a tensor dies, just before it lets go of its memory."""
    if memory.has_one_owner():
        _packs.pop(key, None)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """For the sources that were seen only through views, or emptied while they lived."""
    if phase == "stop" and info["generation"] == 2:
        _drop_freed()


gc.callbacks.append(_after_collection)


def pack_of(name: str, weight: Operand, given: tuple[Tensor, Tensor]) -> Pack:
    """`given` are the caller's own tensors, of which `weight` has views."""
    key = (weight.codes.data_ptr(), weight.scales.data_ptr(), *weight.codes.shape)
    versions = [tensor.inplace_version for tensor in given]
    with _packing:
        pack = _packs.get(key)
        if pack is None or not all(map(_native.Memory.holds, pack.memories, given)):
            _drop_freed()
            (tiles,) = _native.call("pack_swizzled", {}, *weight, None, name)
            ones = paddle.to_tensor(np.ones(tiles.shape[0], np.float32), place=tiles.place)
            pack = _packs[key] = Pack(tiles, ones, list(map(_native.Memory, given)), versions)
            for tensor, memory in zip(given, pack.memories, strict=True):
                weakref.finalize(tensor, _drop_if_last, key, memory).atexit = False
        elif pack.versions != versions:
            _native.call("pack_swizzled", {}, *weight, pack.tiles, name)
            pack.versions = versions
    return pack


def compare_everything(enabled: bool = True) -> None:
    """Have each GEMM compare all of its weights with their pack, and not just a sample of each row.

    No change is then missed, but a call reads the weights three times instead of once. It holds
    for the whole process, and a captured graph keeps the setting that it was captured under.
    """
    global _compares_everything
    require_type("enabled", enabled, bool)
    _compares_everything = enabled


def refresh(pack: Pack, weight: Operand, masked_m: Tensor) -> None:
    """What `compare_everything` adds to a GEMM, which compares the samples itself."""
    if _compares_everything:
        _native.call("refresh_swizzled", {}, *weight, pack.tiles, masked_m)


def mark_changed(tensor: Tensor) -> None:
    """Have the next call repack all of a weight, given its codes, its scales or a view of either.

    Only needed after `set_value`, `copy_` or a foreign kernel changed only some columns, and not
    under `compare_everything`.
    """
    _native.require_tensor("tensor", tensor)
    for pack in _packs.copy().values():
        if any(memory.holds(tensor) for memory in pack.memories):
            pack.versions = None


def packed_bytes() -> int:
    """The memory that all the packs take now, on all devices."""
    return sum(math.prod(pack.tiles.shape) for pack in _packs.copy().values())
