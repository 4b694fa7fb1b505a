"""Describe a checkpoint, and check all of its MoE layers.

The exit status is 1 if anything is wrong.
"""

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tqdm import tqdm

from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, MoEConfig
from paddle_moe_ops.checkpoint.checkpoint import describe_layers
from paddle_moe_ops.checkpoint.config import LATENT_MODULES
from paddle_moe_ops.checkpoint.folder import expand_home
from paddle_moe_ops.checkpoint.load import float_type_of
from paddle_moe_ops.checkpoint.matrices import Matrices, read_input_scale
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.cli.text import print_fact, size

_NVFP4_BYTES = 9 / 16  # for each weight: half a byte, and its share of a block scale
_GLOBAL_SCALE_BYTES = 4  # which count where each row has one
_MAX_PROBLEMS = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=expand_home, help="a checkpoint's folder")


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
        checkpoint.shards.close()
    needed: Counter[str] = Counter()
    input_scales: list[float] = []
    w4a4_problems = _Problems()
    for layer in tqdm(layers, unit=" layers", disable=None, leave=False):
        with problems.noted():
            reader = MoEReader(checkpoint, layer)
            needed += _check(reader)
            input_scales += _input_scales(reader)
            with w4a4_problems.noted():
                reader.require_upright_input_scales()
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
    if w4a4_problems.found:
        print_fact("w4a4", f"not possible: {next(iter(w4a4_problems.found))}")
    elif input_scales:
        _print_input_scales(input_scales)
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
    roles, unquantized = reader.family.projections, reader.unquantized()
    row_scales = reader.has_mxfp4()
    modules = {
        "experts": [weight for role in roles for weight in reader.routed(role)],
        "shared_experts": list(filter(None, map(reader.shared, roles))),
    }
    modules |= {
        name: [weight] for name, weight in zip(LATENT_MODULES, reader.latent(), strict=False)
    }
    for module, weights in modules.items():
        floats = [weight for weight in weights if not isinstance(weight.values, Matrices)]
        for weight in floats:
            largest_magnitude(weight.name, np.asarray(weight.values))
        count = sum(math.prod(weight.shape) for weight in weights)
        kind = "latent projections" if module in LATENT_MODULES else "experts"
        if module in unquantized:
            needed[f"unquantized {kind}"] += count * float_type_of(weights).itemsize
        elif weights:
            label = f"{kind}, once quantized" if floats else f"NVFP4 {kind}"
            rows = sum(weight.shape[0] for weight in weights) if row_scales else 0
            needed[label] += int(count * _NVFP4_BYTES) + rows * _GLOBAL_SCALE_BYTES
    needed["routers and biases"] = sum(array.nbytes for array in reader.small_tensors())
    return needed


def _input_scales(reader: MoEReader) -> list[float]:
    """Those that W4A4 would read."""
    weights = [*reader.weights("up"), *reader.weights("down"), *reader.latent()]
    quantized = (weight for weight in weights if isinstance(weight.values, Matrices))
    return [read_input_scale(reader.checkpoint.shards, weight.name) for weight in quantized]


def _print_input_scales(scales: list[float]) -> None:
    """Bad ones are no problem, as W4A16 has no use for them."""
    bad = np.count_nonzero(~is_usable_scale(np.array(scales, np.float32)))
    if bad == len(scales):
        print_fact("w4a4", "not possible: there are no activation scales")
    else:
        print_fact("w4a4", f"{bad} of {len(scales)} activation scales are missing or unusable")


def _print_block(c: MoEConfig) -> None:
    print_fact(
        "experts",
        f"{c.num_experts} routed and {c.num_shared_experts} shared, "
        f"H = {c.hidden_size}, I = {c.intermediate_size}, {c.activation}"
        + (f" with a limit of {c.limit:g}" if c.limit else "")
        + (f", in a latent space of {c.latent_size}" if c.latent_size else ""),
    )
    routing = {
        f"top {c.top_k} by {c.scoring}": True,
        f"in {c.topk_group} of {c.n_group} groups": c.n_group > 1,
        "with a correction bias": c.correction_bias,
        "renormalized": c.renormalize,
        f"times {c.routed_scaling_factor:g}": c.routed_scaling_factor != 1,
    }
    print_fact("routing", ", ".join(text for text, applies in routing.items() if applies))
