"""MXFP4 weights, which run as NVFP4."""

import math

from paddle import Tensor

from paddle_moe_ops import _mxfp4
from paddle_moe_ops._mxfp4 import MX_BLOCK_SIZE
from paddle_moe_ops.functional._arguments import require_dtype, require_like
from paddle_moe_ops.functional._inplace import upload
from paddle_moe_ops.functional.quantize import NVFP4Tensor


def mxfp4_to_nvfp4(codes: Tensor, scales: Tensor, *, exact: bool = True) -> NVFP4Tensor:
    """The same values as NVFP4, with a global scale for each row: 4.5 bits a weight, for 4.25.

    It is for loading: it works on the host, and so waits for the device. The result is on the
    inputs' device, and shares no memory with them.

    Args:
        codes: uint8 `[..., N, K / 2]`. Two E2M1 codes a byte, the even element in the low nibble.
        scales: uint8 `[..., N, K / 32]`, each the E8M0 byte of 2^(byte - 127). NaN is refused.
        exact: raise a `ValueError` for a row that NVFP4 cannot hold. That takes scales more than
            2^17 apart, on blocks that are not all zeros. If false, the faint blocks of such a row
            are rounded, with a `RuntimeWarning`.
    """
    require_dtype("codes", codes, ("uint8",))
    if codes.ndim < 2 or 2 * codes.shape[-1] % MX_BLOCK_SIZE:
        raise ValueError(
            "codes must have shape [..., N, K / 2] with K a multiple of 32, "
            f"but has {list(codes.shape)}"
        )
    *rows, half_k = codes.shape
    count, blocks, place = math.prod(rows), 2 * half_k // MX_BLOCK_SIZE, codes.place
    require_like("scales", scales, ("uint8",), [*rows, blocks])
    if not scales.place._equals(place):
        raise ValueError(f"scales must be on {place} like codes, but is on {scales.place}")
    exponents = scales.numpy()
    if index := _mxfp4.first_nan(exponents):
        raise ValueError(f"scales has NaN (the byte 255) at {index}")
    flat = codes.numpy().reshape(count, half_k), exponents.reshape(count, blocks)
    name = "scales" if len(rows) == 1 else f"scales, taken as [{count}, {blocks}],"
    arrays = _mxfp4.convert(name, *flat, exact=bool(exact))
    return NVFP4Tensor(*(upload(a.reshape(*rows, *a.shape[1:]), place) for a in arrays))
