"""MXFP4 matrices in each producer's spelling, converted to NVFP4 as they are read."""

from typing import Any, NamedTuple

import numpy as np

from paddle_moe_ops import _mxfp4
from paddle_moe_ops._mxfp4 import MX_BLOCK_SIZE
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import Matrices, Stored
from paddle_moe_ops.checkpoint.names import Names
from paddle_moe_ops.checkpoint.shards import Shards

_CODES, _EXPONENTS = ("U8", "I8"), ("U8", "F8_E8M0")
_BLOCK_BYTES = MX_BLOCK_SIZE // 2


class Tensors(NamedTuple):
    """The two that stand for one MXFP4 weight."""

    codes: str
    scales: str


def find(shards: Shards, weight: str) -> Tensors | None:
    """None if `weight` is not MXFP4. One of the two may be missing, which reading reports."""
    names = Names(weight, shards)
    stacked = Tensors(f"{weight}_blocks", f"{weight}_scales")  # gpt-oss
    if any(name in shards for name in stacked):
        return stacked
    if names.multiplier in shards or names.divisor in shards:
        return None
    codes, scales, short = (
        shards.dtype(name) if name in shards else None
        for name in (weight, names.block_scales, names.short_scale)
    )
    if not codes and (scales in _EXPONENTS if scales else names.packed in shards):
        return Tensors(names.packed, names.block_scales)  # compressed-tensors
    if codes in _CODES and scales in _EXPONENTS:
        return Tensors(weight, names.block_scales)
    if not scales and (codes in _CODES if codes else short):
        return Tensors(weight, names.short_scale)  # DeepSeek
    return None


def read(shards: Shards, tensors: Tensors, shape: tuple[int, ...], index: Any = ()) -> Stored:
    """The matrix at `index` of a weight of `shape`, `[..., N, K]`. Its codes stay in the file."""
    *rows, k = shape
    if k % MX_BLOCK_SIZE:
        raise CheckpointError(
            f"{tensors.codes} is MXFP4, which needs a multiple of {MX_BLOCK_SIZE} inputs, "
            f"but config.json implies {k}"
        )
    blocks = k // MX_BLOCK_SIZE
    for name, columns in zip(tensors, (k // 2, blocks), strict=True):
        stored = shards.entry(name).shape
        if stored == (*rows[:-1], columns, rows[-1]) != (*rows, columns):
            raise CheckpointError(
                f"{name} has shape {list(stored)}, so its axes are in the order [in, out], "
                "but MXFP4 can be read only as [out, in]"
            )
    row = (blocks, _BLOCK_BYTES) if tensors.codes.endswith("_blocks") else (k // 2,)
    codes = shards.read(tensors.codes, _CODES, (*rows, *row)).view(np.uint8).reshape(*rows, -1)
    scales = shards.read(tensors.scales, _EXPONENTS, (*rows, blocks)).view(np.uint8)
    if _mxfp4.first_nan(scales[index]):
        raise CheckpointError(f"{tensors.scales} is NaN at {_mxfp4.first_nan(scales)}")
    name = f"{tensors.scales}[{index[0]}]" if len(shape) > 2 else tensors.scales
    arrays = _mxfp4.convert(name, codes[index], scales[index], exact=False)
    return Stored(tensors.codes, Matrices(*arrays))
