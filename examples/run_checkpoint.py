"""Load an MoE block from an NVFP4 checkpoint, run tokens through it, and report error and time.

By default this is a tiny DeepSeek-V3 that ModelOpt quantized. Its folder has the output of
transformers' own block, which is the reference. With another checkpoint, the reference is this
package's CPU kernels in float32.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import paddle
from ml_dtypes import bfloat16

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.nn import NVFP4MoE

DEFAULT = Path(__file__).resolve().parents[1] / "tests/data/checkpoints/deepseek_v3_modelopt"
TOLERANCE = 0.006


def load_reference(checkpoint: str, layer: int, tokens: int) -> tuple[np.ndarray, np.ndarray, str]:
    paddle.set_device("cpu")
    block = NVFP4MoE.from_pretrained(checkpoint, layer)
    if (stored := Path(checkpoint, "expected.npz")).is_file():
        expected = np.load(stored)
        return expected["x"][:tokens], expected[f"layer{layer}.out"][:tokens], "transformers"
    x = np.random.default_rng(0).standard_normal((tokens, block.config.hidden_size), np.float32)
    x = x.astype(bfloat16).astype(np.float32)
    return x, block(paddle.to_tensor(x)).numpy(), "the CPU kernels in float32"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default=str(DEFAULT), help="a folder or a hub id")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument(
        "--device", default=paddle.get_device(), help="Paddle's default: %(default)s"
    )
    args = parser.parse_args()

    try:
        x, expected, source = load_reference(args.checkpoint, args.layer, args.tokens)
    except CheckpointError as error:
        sys.exit(f"error: {error}")
    paddle.set_device(args.device)
    block = NVFP4MoE.from_pretrained(args.checkpoint, args.layer)
    tokens = paddle.to_tensor(x.astype(bfloat16).view(np.uint16))  # Paddle's bfloat16 in NumPy

    seconds = []
    for _ in range(11):
        start = time.perf_counter()
        out = block(tokens)
        if args.device != "cpu":
            paddle.device.synchronize()
        seconds.append(time.perf_counter() - start)
    result = out.numpy().view(bfloat16).astype(np.float32)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)

    print(block)
    print(f"device: {args.device}, with Paddle {paddle.__version__}")
    print(f"time:   {1e3 * statistics.median(seconds):.3f} ms for {len(x)} bfloat16 tokens")
    print(f"error:  {error:.4f} relative to {source} (the promise is {TOLERANCE})")
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
