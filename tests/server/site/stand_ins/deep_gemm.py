"""FastDeploy's FP8 linear layers: DeepGEMM, and Paddle's kernel that quantizes its input."""

import numpy as np

from stand_ins.arrays import floats, tensor_of, to_fp8, view

BLOCK = 128


def fp8_quant_blockwise(x, using_pow2_scale, output_scale_transpose, using_ue8m0_scale):
    assert output_scale_transpose and not (using_pow2_scale or using_ue8m0_scale)
    codes, scales = to_fp8(floats(x).reshape(x.shape[0], -1, BLOCK))
    return tensor_of(codes.reshape(x.shape), "float8_e4m3fn"), tensor_of(scales.T, "float32")


def ceil_div(a, b):
    return -(-a // b)


def fp8_gemm_nt(lhs, rhs, out):
    """A scale covers 1 x 128 of the input, and 128 x 128 of the weight."""

    def decode(codes, scales, rows):
        spread = np.kron(floats(scales), np.ones((rows, BLOCK), np.float32))
        return floats(codes) * spread[: codes.shape[0], : codes.shape[1]]

    view(out)[...] = decode(*lhs, 1) @ decode(*rhs, BLOCK).T
