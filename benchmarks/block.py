"""Time whole MoE blocks and their parts through Paddle, beside cuBLAS and PyTorch's grouped GEMM.

The blocks have the shapes and the mix of precisions of published checkpoints. Needs a Hopper GPU,
Paddle, and PyTorch 2.11 for CUDA 13.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import binaries
import paddle
import torch
from ours import normal, random_block, time_paddle, to_paddle
from peers import TorchGrouped
from problem import DEVICE, TOKENS, Batch, Shape, random_batch, random_layer
from timing import run_and_time

from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import float_moe

SIGMOID = {"scoring": "sigmoid", "correction_bias": True}
FLOAT_SHARED = {"num_shared_experts": 1, "unquantized": ("shared_experts",)}
BLOCKS: dict[str, tuple[Shape, dict[str, Any]]] = {
    "qwen3-30b": (Shape(128, 8, 2048, 768), {}),
    "dsv3-tp8": (
        Shape(256, 8, 7168, 256),
        SIGMOID | {"n_group": 8, "topk_group": 4, "num_shared_experts": 1},
    ),
    "qwen3.5-35b": (Shape(256, 8, 2048, 512), FLOAT_SHARED | {"shared_gate": True}),
    "glm4.5-air": (Shape(128, 8, 4096, 1408), FLOAT_SHARED | SIGMOID),
    "qwen3-30b-bf16": (Shape(128, 8, 2048, 768), {"unquantized": ("experts",)}),
}
NVFP4_BLOCKS = [
    label for label, (_, given) in BLOCKS.items() if "experts" not in given.get("unquantized", ())
]
# A ratio's name, its numerator, and the times that add up to its denominator.
RATIOS = {
    "logits over cuBLAS": ("logits", ["cublas_logits"]),
    "block over its experts": ("block", ["experts"]),
    "block over its parts": ("block", ["route", "experts", "cublas_shared"]),
    "experts over PyTorch": ("experts", ["torch_experts"]),
}


def time_ours(work: Callable[[], paddle.Tensor]) -> float:
    return time_paddle(work)[0]


class Block:
    def __init__(self, shape: Shape, options: dict[str, Any]) -> None:
        experts, _, hidden, width = shape
        self.block = random_block(shape, **options)
        self.floats = options.get("unquantized", ())
        self.router = normal(experts, hidden)
        self.gate_up, self.down = normal(2 * width, hidden), normal(hidden, width)
        if "experts" in self.floats:
            self.peer = TorchGrouped(shape, *random_layer(shape))

    def shared_mlp(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ self.gate_up.T).chunk(2, dim=1)
        return (torch.nn.functional.silu(gate) * up) @ self.down.T

    def measure(self, x: torch.Tensor) -> dict[str, float]:
        block, ours, router = self.block, to_paddle(x), to_paddle(self.router)
        routing = block.route(ours)
        moe = float_moe if "experts" in self.floats else F.fused_moe
        times = {
            "block": time_ours(lambda: block(ours)),
            "route": time_ours(lambda: block.route(ours)[1]),
            "experts": time_ours(lambda: moe(ours, block.experts, *routing)),
            "logits": time_ours(lambda: F.router_logits(ours, router)),
            "cublas_logits": run_and_time(
                lambda: torch.mm(x, self.router.T, out_dtype=torch.float32)
            ),
        }
        if "shared_experts" in self.floats:
            times["cublas_shared"] = run_and_time(lambda: self.shared_mlp(x))
        if "experts" in self.floats:
            same_routing = (torch.from_numpy(t.numpy()).to(DEVICE) for t in routing)
            times["torch_experts"] = self.peer.measure(Batch(x, *same_routing))[0]
        return times


def ratios_of(times: dict[str, float]) -> dict[str, float]:
    return {
        name: times[ours] / sum(times[part] for part in parts)
        for name, (ours, parts) in RATIOS.items()
        if times.keys() >= set(parts)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("block.json"))
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    binaries.add_argument(parser)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if set(args.blocks) - set(NVFP4_BLOCKS):  # only float experts have a peer here
            binaries.unpack(args.binaries, Path(folder))
            binaries.load(Path(folder))
        for label in args.blocks:
            shape, options = BLOCKS[label]
            block, x = Block(shape, options), random_batch(shape, max(args.tokens)).x
            for tokens in args.tokens:
                times = block.measure(x[:tokens])
                ratios = ratios_of(times)
                rows.append({"block": label, "tokens": tokens, "us": times, "ratios": ratios})
                print(
                    f"{label:<15}{tokens:>5}",
                    *(f"{name} {us:.1f}" for name, us in times.items()),
                    *(f"{name} {ratio:.2f}x" for name, ratio in ratios.items()),
                    sep="  ",
                )
    if costs := [r["ratios"]["block over its experts"] for r in rows if r["block"] in NVFP4_BLOCKS]:
        mean = statistics.geometric_mean(costs)
        print(f"An NVFP4 block over its fused_moe: a geometric mean of {mean:.3f}x")
    args.output.write_text(
        json.dumps({"gpu": torch.cuda.get_device_name(), "rows": rows}, indent=1)
    )


if __name__ == "__main__":
    main()
