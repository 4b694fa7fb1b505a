"""Time fused_moe through Paddle beside SGLang's Muse Spark kernel, on the one shape that it serves.

That is a rank's 32 of 256 experts, top-8, H = I = 4096. Other ranks' ids are -1. Muse also
normalizes each expert's output, so results are compared by direction, on the tokens that have one
local expert. Needs a Hopper GPU, Paddle, PyTorch and cuda-bindings.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from ours import Ours
from problem import BF16, DEVICE, Batch, Shape, Weight, random_batch, random_layer
from timing import run_and_time

HERE = Path(__file__).resolve().parent
LAYER = Shape(256, 8, 4096, 4096)
RANK = LAYER._replace(experts=32)
TOKENS = (1, 2, 8, 32, 128, 256)
FIRST_IDS = (3, 40, 50, 60, 70, 80, 90, 100)  # so that every batch has a token to compare
LEAST_COSINE = 0.999


class Muse:
    def __init__(self, source: Path, gate_up: Weight, down: Weight) -> None:
        sys.path.insert(0, str(source))
        muse = importlib.import_module("sglang.kernels.ops.moe.muse_spark_nvfp4_w4a16_moe")
        # Its kernels for more than 256 tokens would take minutes to compile.
        muse._CONFIGS, muse._SP_CONFIGS = muse._CONFIGS[:5], ()
        build, find = muse.cu.build_module, muse.cu.function
        muse.cu.build_module = lambda name, *rest: None if "big" in name else build(name, *rest)
        muse.cu.function = lambda module, *rest: None if module is None else find(module, *rest)
        self.run = muse.nvfp4_w4a16_moe_with_post_norm
        self.weights = (
            muse.repack_nvfp4_experts(gate_up.codes, gate_up.scales, True),
            gate_up.global_scale,
            muse.repack_nvfp4_experts(down.codes, down.scales, False),
            down.global_scale,
            torch.ones(RANK.experts * RANK.hidden, dtype=BF16, device=DEVICE),  # the norms'
        )

    def measure(self, batch: Batch) -> tuple[float, torch.Tensor]:
        out = torch.empty_like(batch.x)
        return run_and_time(lambda: self.run(*batch, *self.weights, out)), out


def local_batch(tokens: int) -> Batch:
    x, ids, weights = random_batch(LAYER, tokens)
    ids[0] = torch.tensor(FIRST_IDS)
    return Batch(x, torch.where(ids < RANK.experts, ids, -1), weights)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("muse.json"))
    parser.add_argument(
        "--source",
        type=Path,
        default=HERE.parent / "build" / "muse",
        help="the output of pack_muse.sh, which is run if this is missing",
    )
    args = parser.parse_args()
    if not (args.source / "sglang").is_dir():
        subprocess.run([HERE / "pack_muse.sh", args.source], check=True)

    weights = random_layer(RANK)
    layers = Muse(args.source, *weights), Ours(RANK, *weights)
    rows = []
    for tokens in TOKENS:
        batch = local_batch(tokens)
        (muse_us, theirs), (ours_us, ours) = (layer.measure(batch) for layer in layers)
        lone = (batch.ids >= 0).sum(1) == 1
        cosine = torch.cosine_similarity(ours[lone].float(), theirs[lone].float()).min().item()
        agree = cosine > LEAST_COSINE
        rows.append({"tokens": tokens, "muse_us": muse_us, "ours_us": ours_us, "agree": agree})
        print(
            f"{tokens:>4}  Muse {muse_us:.1f}  ours {ours_us:.1f}  {muse_us / ours_us:.2f}x",
            "" if agree else " the results differ",
            flush=True,
        )
    ratios = [row["muse_us"] / row["ours_us"] for row in rows]
    mean = statistics.geometric_mean(ratios)
    print(f"Muse's time over ours: a geometric mean of {mean:.3f}, and at least {min(ratios):.3f}")
    args.output.write_text(
        json.dumps({"gpu": torch.cuda.get_device_name(), "rows": rows}, indent=1)
    )
    return 0 if all(row["agree"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
