"""Describe a checkpoint, and check all of its MoE layers.

The exit status is 1 if anything is wrong, or if the layer could not run it.
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, MoEConfig
from paddle_moe_ops.checkpoint.checkpoint import describe_layers
from paddle_moe_ops.checkpoint.load import require_runnable
from paddle_moe_ops.checkpoint.matrices import Matrices
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.cli.text import print_fact, size

_NVFP4_BYTES = 9 / 16  # for each weight: half a byte, and its share of a block scale
_MAX_PROBLEMS = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a checkpoint's folder")


def run(options: Namespace) -> int:
    if not options.path.is_dir():
        raise CheckpointError(f"{options.path} is not a folder")
    checkpoint = Checkpoint(options.path)
    layers, problems = checkpoint.moe_layers(), _Problems()
    if not layers:
        problems.found["there is no MoE layer"] = None
    stored = 0
    files = checkpoint.shards.by_file()
    for names in files.values():
        with problems.noted():
            stored += sum(len(checkpoint.shards.entry(name).data) for name in names)
    needed: Counter[str] = Counter()
    for layer in tqdm(layers, unit=" layers", disable=None, leave=False):
        with problems.noted():
            reader = MoEReader(checkpoint, layer)
            needed += _check(reader)
            require_runnable(reader)
        checkpoint.shards.close()

    unnamed = "quantized, by no config" if checkpoint.is_quantized else "unquantized"
    print_fact("family", checkpoint.architecture.model_type)
    print_fact("format", checkpoint.format.name or unnamed)
    print_fact("files", f"{len(files)}, with {size(stored)} of tensors")
    print_fact("layers", describe_layers(layers))
    _print_block(checkpoint.architecture.moe)
    if needed:
        parts = ", ".join(f"{size(count)} of {kind}" for kind, count in needed.items())
        print_fact("memory", f"{size(needed.total())} for the MoE blocks, before padding: {parts}")
    for problem in list(problems.found)[:_MAX_PROBLEMS]:
        print_fact("problem", problem)
    if (more := len(problems.found) - _MAX_PROBLEMS) > 0:
        print_fact("problem", f"and {more} more")
    if not problems.found:
        print_fact("problems", "none")
    return int(bool(problems.found))


class _Problems:
    """Without repeats: one missing shard spoils many layers."""

    def __init__(self) -> None:
        self.found: dict[str, None] = {}

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.found[str(error)] = None


def _check(reader: MoEReader) -> Counter[str]:
    """Read all that loading would, and return the bytes that it would take, by kind."""
    needed: Counter[str] = Counter()
    for role in reader.family.projections:
        for weight in reader.weights(role):
            if isinstance(values := weight.values, Matrices):
                needed["NVFP4 experts"] += values.codes.size + values.scales.size
                continue
            largest_magnitude(weight.name, values)
            if reader.checkpoint.is_quantized:
                needed["unquantized experts"] += values.nbytes
            else:
                needed["experts, once quantized"] += int(values.size * _NVFP4_BYTES)
    needed["routers and biases"] = sum(array.nbytes for array in reader.small_tensors())
    return needed


def _print_block(c: MoEConfig) -> None:
    print_fact(
        "experts",
        f"{c.num_experts} routed and {c.num_shared_experts} shared, "
        f"H = {c.hidden_size}, I = {c.intermediate_size}, {c.activation}",
    )
    routing = {
        f"top {c.top_k} by {c.scoring}": True,
        f"in {c.topk_group} of {c.n_group} groups": c.n_group > 1,
        "with a correction bias": c.correction_bias,
        "renormalized": c.renormalize,
        f"times {c.routed_scaling_factor:g}": c.routed_scaling_factor != 1,
    }
    print_fact("routing", ", ".join(text for text, applies in routing.items() if applies))
