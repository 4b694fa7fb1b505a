"""Describe a checkpoint, and check all of its MoE layers.

The exit status is 1 if anything is wrong.
"""

import json
import math
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, MoEConfig
from paddle_moe_ops.checkpoint.checkpoint import describe_layers
from paddle_moe_ops.checkpoint.config import LATENT_MODULES
from paddle_moe_ops.checkpoint.folder import expand_home, is_hub_id
from paddle_moe_ops.checkpoint.load import float_type_of
from paddle_moe_ops.checkpoint.matrices import Matrices, Stored, read_input_scale
from paddle_moe_ops.checkpoint.moe_config import require_runnable
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.cli.text import print_fact, size

_NVFP4_BYTES = 9 / 16  # for each weight: half a byte, and its share of a block scale
_GLOBAL_SCALE_BYTES = 4  # which count where each row has one
_MAX_PROBLEMS = 20

Report = dict[str, Any]  # docs/checkpoints.md lists its keys


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="SOURCE", help="a checkpoint's folder, or a Hugging Face id to download"
    )
    parser.add_argument("--revision", help="a Hugging Face id's branch, tag or commit")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: Namespace) -> int:
    try:
        if not (is_hub_id(options.path) or expand_home(options.path).exists()):
            raise CheckpointError(f"{options.path} is not a folder")
        report = _examine(Checkpoint(options.path, revision=options.revision))
    except CheckpointError as error:
        if not options.json:
            raise
        report = {"source": options.path, "problems": [str(error)]}
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return int(bool(report["problems"]))


def _examine(checkpoint: Checkpoint) -> Report:
    layers, drafts, problems = checkpoint.moe_layers(), checkpoint.draft_layers(), _Problems()
    if not layers + drafts:
        problems.found["there is no MoE layer"] = None
    stored = 0
    files = checkpoint.shards.by_file()
    for names in files.values():
        with problems.noted():
            stored += sum(len(checkpoint.shards.entry(name).data) for name in names)
        checkpoint.shards.close()
    needed: Counter[str] = Counter()
    input_scales: list[float] = []
    w4a4_problems, blocks = _Problems(), defaultdict(list)
    for layer in tqdm(layers + drafts, unit=" layers", disable=None, leave=False):
        with problems.noted():
            whole = MoEReader(checkpoint, layer)
            blocks[config := whole.stored_config()].append(layer)
            with problems.noted():
                require_runnable(config)
            for reader in whole.with_images():
                needed += _check(reader, config.row_scales)
                with w4a4_problems.noted():
                    input_scales += _input_scales(reader)
                    reader.require_upright_input_scales()
        checkpoint.shards.close()

    unusable = int(np.count_nonzero(~is_usable_scale(np.array(input_scales, np.float32))))
    if unusable == len(input_scales):
        w4a4_problems.found["there are no activation scales"] = None
    unnamed = "quantized, by no config" if checkpoint.is_quantized else "unquantized"
    return {
        "source": checkpoint.folder.name,
        "commit": checkpoint.folder.commit,
        "family": checkpoint.architecture.model_type,
        "format": checkpoint.format.name or unnamed,
        "files": len(files),
        "stored_bytes": stored,
        "layers": layers,
        "draft_layers": drafts,
        "blocks": [
            {"layers": numbers, "config": asdict(config)}
            for config, numbers in (blocks or {checkpoint.architecture.moe: []}).items()
        ],
        "memory_bytes": dict(needed),
        "w4a4": {
            "activation_scales": len(input_scales),
            "unusable": unusable,
            "problem": next(iter(w4a4_problems.found), None),
        },
        "problems": list(problems.found),
    }


def _print(report: Report) -> None:
    print_fact("family", report["family"])
    print_fact("format", report["format"])
    if report["commit"]:
        print_fact("commit", report["commit"])
    print_fact("files", f"{report['files']}, with {size(report['stored_bytes'])} of tensors")
    print_fact("layers", describe_layers(report["layers"]))
    if report["draft_layers"]:
        print_fact("drafts", describe_layers(report["draft_layers"]))
    # By arithmetic alone: `memory` tells how the weights are held.
    kinds: dict[MoEConfig, list[int]] = defaultdict(list)
    for block in report["blocks"]:
        config = replace(MoEConfig(**block["config"]), unquantized=(), row_scales=False)
        kinds[config] += block["layers"]
    for config, layers in kinds.items():
        _print_block(config, f"in {describe_layers(sorted(layers))}, " * (len(kinds) > 1))
    if needed := report["memory_bytes"]:
        parts = ", ".join(f"{size(count)} of {kind}" for kind, count in needed.items())
        total = size(sum(needed.values()))
        print_fact("memory", f"{total} for the MoE blocks, before padding: {parts}")
    # Bad activation scales are no problem, as W4A16 has no use for them.
    count, unusable, problem = report["w4a4"].values()
    if problem and needed:
        print_fact("w4a4", f"not possible: {problem}")
    elif count:
        print_fact("w4a4", f"{unusable} of {count} activation scales are missing or unusable")
    problems = report["problems"]
    for problem in problems[:_MAX_PROBLEMS]:
        print_fact("problem", problem)
    if (more := len(problems) - _MAX_PROBLEMS) > 0:
        print_fact("problem", f"and {more} more")
    if not problems:
        print_fact("problems", "none")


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


def _groups(reader: MoEReader) -> Iterator[tuple[str, list[Stored]]]:
    """A module's name, and one projection of it at a time: FP8 is decoded as it is read."""
    for role in reader.family.projections:
        yield "experts", reader.routed(role)
        if shared := reader.shared(role):
            yield "shared_experts", [shared]
    for module, weight in zip(LATENT_MODULES, reader.latent(), strict=False):
        yield module, [weight]


def _check(reader: MoEReader, row_scales: bool) -> Counter[str]:
    """Read all that loading would, and return the bytes that it would take, by kind."""
    needed: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    unquantized, dtypes = reader.unquantized(), defaultdict(set)
    for module, weights in _groups(reader):
        floats = [weight for weight in weights if not isinstance(weight.values, Matrices)]
        for weight in floats:
            largest_magnitude(weight.name, np.asarray(weight.values))
        count = sum(math.prod(weight.shape) for weight in weights)
        if module in unquantized:
            counts[module] += count
            dtypes[module].add(float_type_of(weights))
        else:
            label = f"{_kind(module)}, once quantized" if floats else f"NVFP4 {_kind(module)}"
            rows = sum(weight.shape[0] for weight in weights) if row_scales else 0
            needed[label] += int(count * _NVFP4_BYTES) + rows * _GLOBAL_SCALE_BYTES
    for module, count in counts.items():
        dtype = dtypes[module].pop() if len(dtypes[module]) == 1 else np.dtype(np.float32)
        needed[f"unquantized {_kind(module)}"] += count * dtype.itemsize
    needed["routers and biases"] = sum(array.nbytes for array in reader.small_tensors())
    return needed


def _kind(module: str) -> str:
    return "latent projections" if module in LATENT_MODULES else "experts"


def _input_scales(reader: MoEReader) -> list[float]:
    """Those that W4A4 would read."""
    layout, floats = reader.layout, reader.unquantized()
    modules = {module: [location] for module, location in layout.latent.items()}
    modules["experts"] = [layout.expert(e, role) for role in ("up", "down") for e in reader.kept]
    modules["shared_experts"] = [at for role, at in layout.shared.items() if role != "gate"]
    quantized = (at for module, ats in modules.items() if module not in floats for at in ats)
    return [read_input_scale(reader.checkpoint.shards, location) for location in quantized]


def _print_block(c: MoEConfig, layers: str) -> None:
    images = f"; {c.num_image_experts} more for images, I = {c.image_intermediate_size}"
    print_fact(
        "experts",
        f"{layers}{c.num_experts} routed and {c.num_shared_experts} shared, "
        f"H = {c.hidden_size}, I = {c.intermediate_size}, {c.activation}"
        + (f" with a limit of {c.limit:g}" if c.limit else "")
        + (f", in a latent space of {c.latent_size}" if c.latent_size else "")
        + (images if c.num_image_experts else ""),
    )
    routing = {
        f"top {c.top_k} by {c.scoring}": not c.hash_vocab_size,
        f"{c.top_k} by the token's id, weighed by {c.scoring}": bool(c.hash_vocab_size),
        f"in {c.topk_group} of {c.n_group} groups": c.n_group > 1,
        "with a correction bias": c.correction_bias,
        "renormalized": c.renormalize,
        f"times {c.routed_scaling_factor:g}": c.routed_scaling_factor != 1,
    }
    print_fact("routing", ", ".join(text for text, applies in routing.items() if applies))
