"""Times partial RoPE through Paddle, beside a device copy of the same tensor.

python benchmarks/rope.py [--output FILE]
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import torch
from ours import time_paddle, to_paddle
from problem import BF16, DEVICE
from timing import run_and_time

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F

TOKENS, HEADS, HEAD_DIM, ROTARY = 4096, 128, 192, 64  # DeepSeek-V3's query
COPIED = HEAD_DIM - ROTARY
ORDERS = ("neox", "interleaved", "interleaved_to_halves")
CHECKED_TOKENS = [*range(0, TOKENS, 131), TOKENS - 1]


def halves(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.chunk(2, -1)


def adjacent(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x[..., 0::2], x[..., 1::2]


def reference(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, reads: Callable, writes: Callable
) -> torch.Tensor:
    """In the dtype of the tables, `[1, T, 1, P / 2]`."""
    a, b = reads(x[..., COPIED:].to(cos.dtype))
    out = x.clone()
    first, second = writes(out[..., COPIED:])
    first[:], second[:] = a * cos - b * sin, b * cos + a * sin
    return out


def matches(bits: Any, expected: torch.Tensor) -> bool:
    checked = torch.from_numpy(bits[:, CHECKED_TOKENS]).view(BF16)
    return torch.equal(checked, expected)


def time_copy(x: torch.Tensor) -> float:
    # An element-wise kernel, as in timing.measure_machine.
    source = x.view(torch.float32)
    return run_and_time(partial(torch.neg, source, out=torch.empty_like(source)))


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    x = torch.randn(1, TOKENS, HEADS, HEAD_DIM, dtype=BF16, device=DEVICE)
    angles = 100 * torch.rand(1, TOKENS, 1, ROTARY // 2)
    cos, sin = angles.cos(), angles.sin()
    sample = x[:, CHECKED_TOKENS].cpu(), cos[:, CHECKED_TOKENS], sin[:, CHECKED_TOKENS]
    copy_us, source, rows = time_copy(x), to_paddle(x), {}

    tables = [to_paddle(table.to(BF16).tile(2)) for table in (cos, sin)]
    some_x, some_cos, some_sin = (array.to(BF16) for array in sample)
    us, out = time_paddle(lambda: F.fused_partial_rope(source, *tables))
    expected = reference(some_x, some_cos, some_sin, adjacent, halves)
    rows["forward"] = {"us": us, "correct": matches(out, expected)}

    # The gradient's operator alone: autograd would add a copy of the gradient that it is given.
    us, out = time_paddle(lambda: _native.call("partial_rope_grad", {"x": source}, *tables)[0])
    expected = reference(some_x, some_cos, -some_sin, halves, adjacent)
    rows["backward"] = {"us": us, "correct": matches(out, expected)}
    for row in rows.values():
        row["of_copy_bandwidth"] = copy_us / row["us"]

    positions = to_paddle(torch.arange(TOKENS)[None])
    cache = to_paddle(torch.cat([cos, sin], -1).view(TOKENS, ROTARY))

    def in_place(target: paddle.Tensor, order: str) -> paddle.Tensor:
        F.fused_partial_rope_(
            target, positions, cache, head_dim=HEAD_DIM, rotary_offset=COPIED, order=order
        )
        return positions  # something small for time_paddle to fetch

    for order in ORDERS:
        # Each replay rotates again, so the result is checked before the timing.
        target = to_paddle(x)
        in_place(target, order)
        reads = halves if order == "neox" else adjacent
        writes = adjacent if order == "interleaved" else halves
        correct = matches(target.numpy(), reference(*sample, reads, writes))
        us, _ = time_paddle(partial(in_place, target, order))
        rows[f"in place, {order}"] = {
            "us": us,
            "correct": correct,
            "of_forward_time": us / rows["forward"]["us"],
        }

    return {
        "gpu": torch.cuda.get_device_name(),
        "paddle": paddle.__version__,
        "place": paddle.get_device(),
        "shape": list(x.shape),
        "rotary": ROTARY,
        "copy_us": copy_us,
        "copy_tb_s": 2 * x.nbytes / copy_us / 1e6,
        "rows": rows,
    }


def report(result: dict[str, Any]) -> None:
    print("{gpu}, Paddle {paddle} on {place}: bfloat16 {shape}, {rotary} rotary".format(**result))
    print(f"{'device copy':32}{result['copy_us']:7.1f} us  {result['copy_tb_s']:.2f} TB/s")
    for name, row in result["rows"].items():
        if "of_copy_bandwidth" in row:
            ratio = f"{row['of_copy_bandwidth']:.1%} of the copy's bandwidth"
        else:
            ratio = f"{row['of_forward_time']:.3f}x the forward's time"
        print(f"{name:32}{row['us']:7.1f} us  {ratio}{'' if row['correct'] else '  WRONG'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    output = parser.parse_args().output
    result = measure()
    report(result)
    if output:
        output.write_text(json.dumps(result, indent=1))
    return 0 if all(row["correct"] for row in result["rows"].values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
