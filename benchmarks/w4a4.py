"""Time the pieces of W4A4 and the FlashInfer drop-in through Paddle, on full masked groups.

Every result is checked against PyTorch. Needs a GPU, Paddle and PyTorch.
"""

import sys
from collections.abc import Iterator
from functools import partial

import paddle
import torch
from gemms import MASKED_LAYER, Timed, pack, products, random_rows, time_ours
from ours import Ours, time_paddle, to_paddle
from problem import (
    BF16,
    DEVICE,
    DOWN_INPUT_SCALE,
    I32,
    UP_INPUT_SCALE,
    Batch,
    Weight,
    random_layer,
    reference,
    round_to_nvfp4,
)
from torch import Tensor

from paddle_moe_ops import compat
from paddle_moe_ops import functional as F

ROWS = (16, 256)
TOLERANCE = 0.04
EXPERTS = MASKED_LAYER.experts


def each(value: float, dtype: torch.dtype = torch.float32) -> paddle.Tensor:
    return to_paddle(torch.full((EXPERTS,), value, dtype=dtype))


def rounded(x: Tensor) -> Tensor:
    return round_to_nvfp4(x.float().flatten(0, 1), UP_INPUT_SCALE).view(x.shape)


def time_quantizer(x: Tensor, silu_and_mul: bool) -> Timed:
    inputs = to_paddle(x), each(UP_INPUT_SCALE), each(x.shape[1], I32)
    quantize = partial(F.nvfp4_quantize_activations, *inputs, silu_and_mul=silu_and_mul)
    if silu_and_mul:
        gate, up = x.float().chunk(2, dim=2)
        x = (torch.nn.functional.silu(gate) * up).to(BF16)
    out, expected = torch.from_numpy(F.nvfp4_dequantize(quantize()).numpy()), rounded(x).cpu()
    error = (out - expected).norm() / expected.norm()
    return Timed(time_paddle(lambda: quantize().codes)[0], error.item())


def swizzled(scales: Tensor) -> Tensor:
    experts, rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, 0, 0, -rows % 128))
    return padded.view(experts, -1, 4, 32, columns // 4, 4).transpose(2, 4).reshape(padded.shape)


def time_swizzles(rows: int) -> Iterator[tuple[str, Timed]]:
    plain = torch.randint(127, (EXPERTS, rows, MASKED_LAYER.hidden // 16), dtype=torch.uint8)
    tiled = swizzled(plain)
    for op, arguments, expected in (
        (F.swizzle_scales, [to_paddle(plain)], tiled),
        (F.unswizzle_scales, [to_paddle(tiled), *plain.shape[1:]], plain),
    ):
        microseconds, out = time_paddle(partial(op, *arguments))
        yield op.__name__, Timed(microseconds, float((out != expected.numpy()).any()))


def time_products(x: Tensor, gate_up: Weight, down: Weight) -> Iterator[tuple[str, Timed]]:
    given, counts = to_paddle(x), each(x.shape[1], I32)
    gemm = partial(F.nvfp4_grouped_gemm_masked, weight=pack(gate_up), masked_m=counts)
    for name, rows, values in (
        ("masked GEMM, bfloat16", given, x),
        (
            "masked GEMM, NVFP4",
            F.nvfp4_quantize_activations(given, each(UP_INPUT_SCALE)),
            rounded(x),
        ),
    ):
        expected = products(list(values), gate_up).unflatten(0, x.shape[:2])
        yield name, time_ours(partial(gemm, rows), expected)

    ids = torch.arange(EXPERTS, device=DEVICE).repeat_interleave(x.shape[1])[:, None]
    batch = Batch(x.flatten(0, 1), ids, torch.ones(ids.shape, device=DEVICE))
    expected = reference(batch, gate_up, down, "w4a4").view(x.shape)
    experts = Ours(MASKED_LAYER, gate_up, down).experts
    moe = partial(F.fused_moe_masked, given, experts, counts, precision="w4a4")
    yield "fused_moe_masked", time_ours(moe, expected)

    stored = {}
    for name, inverse, weight, scale in (
        ("w1", "input_global_scale", gate_up, UP_INPUT_SCALE),
        ("w2", "a2_global_scale", down, DOWN_INPUT_SCALE),
    ):
        stored[name], stored[inverse] = to_paddle(weight.codes), each(1 / scale)
        stored[f"{name}_blockscale"] = to_paddle(swizzled(weight.scales))
        stored[f"{name}_alpha"] = to_paddle(scale * weight.global_scale)
    drop_in = partial(
        compat.flashinfer_cutedsl_moe_masked, (given, None), masked_m=counts, **stored
    )
    yield "flashinfer_cutedsl_moe_masked", time_ours(drop_in, expected)


def cases(rows: int, gate_up: Weight, down: Weight) -> Iterator[tuple[str, Timed]]:
    x = random_rows(EXPERTS, rows, MASKED_LAYER.hidden)
    yield "quantize", time_quantizer(x, False)
    both = random_rows(EXPERTS, rows, 2 * MASKED_LAYER.intermediate)
    yield "SiLU, multiply and quantize", time_quantizer(both, True)
    yield from time_swizzles(rows)
    yield from time_products(x, gate_up, down)


def main() -> int:
    layer, passed = random_layer(MASKED_LAYER), True
    print(f"{torch.cuda.get_device_name()}, Paddle {paddle.__version__}, {MASKED_LAYER}")
    print(f"{'':<32}{'rows':>6}{'us':>8}{'error':>8}")
    for rows in ROWS:
        for name, (microseconds, error) in cases(rows, *layer):
            passed &= error < TOLERANCE
            print(f"{name:<32}{rows:>6}{microseconds:>8.1f}{error:>8.4f}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
