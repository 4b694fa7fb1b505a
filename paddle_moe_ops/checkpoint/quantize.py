"""From a 16-bit or block-FP8 checkpoint to the bytes and layout of ModelOpt's weight-only export.

As in that export, gate and up share a global scale, since other loaders read only one of the two.
"""

import logging
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from paddle_moe_ops import __version__
from paddle_moe_ops._arrays import FLOAT_TYPES
from paddle_moe_ops._format import BLOCK_SIZE, require_method
from paddle_moe_ops.checkpoint import codec
from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.errors import CheckpointError, printable
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.folder import expand_home, is_lfs_pointer
from paddle_moe_ops.checkpoint.formats import QUANT_CONFIG
from paddle_moe_ops.checkpoint.fp8_source import FP8Source
from paddle_moe_ops.checkpoint.matrices import Deferred, Matrices, Stored
from paddle_moe_ops.checkpoint.names import Names
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.shards import INDEX, SINGLE_FILE
from paddle_moe_ops.checkpoint.transpose import dense
from paddle_moe_ops.checkpoint.writer import staged, write_json, write_shard

_log = logging.getLogger(__name__)
_ALGORITHM = "W4A16_NVFP4"
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".pdparams")


@dataclass
class LayerReport:
    """What quantizing did to the experts of one layer."""

    bytes_before: int = 0
    bytes_after: int = 0
    _squared_norm: float = 0
    _squared_error: float = 0

    @property
    def error(self) -> float:
        """Of the weights, relative, in the L2 norm."""
        return math.sqrt(self._squared_error / (self._squared_norm or 1))


class _Job(NamedTuple):
    """One weight of the output."""

    name: str
    source: Stored
    global_scale: Callable[[], float]


def quantize_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    revision: str | None = None,
    progress: bool = False,
    method: str = "nearest",
) -> dict[int, LayerReport]:
    """Quantize the routed and shared experts of `source`, a folder or Hugging Face id.

    It is 16-bit or block FP8. Other tensors and files are copied, FP8 matrices as bfloat16.
    `destination` must be new or empty, and a failure leaves it so. Works a shard at a time, on
    Paddle's current device. `revision` is a hub id's branch, tag or commit. `method` is that of
    `nvfp4_quantize`.
    """
    require_method(method)
    checkpoint = Checkpoint(source, revision=revision)
    if checkpoint.is_quantized:
        raise CheckpointError(f"{checkpoint.folder.name} is quantized already")
    readers = {layer: MoEReader(checkpoint, layer) for layer in checkpoint.moe_layers()}
    if not readers:
        raise CheckpointError(f"{checkpoint.folder.name} has no MoE layer")
    for reader in readers.values():
        # Checks the router, the biases and the latent projections, which are otherwise only copied.
        reader.small_tensors()
        reader.latent()
    reports = {layer: LayerReport() for layer in readers}
    others = _other_files(checkpoint)
    with staged(expand_home(destination)) as folder:
        for file, path in others.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / file)
        with tqdm(total=len(checkpoint.shards), unit=" tensors", disable=not progress) as bar:
            skipped = _write_shards(checkpoint, readers, reports, method, folder, bar)
        _write_configs(checkpoint.config, skipped, folder)
    return reports


def _other_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files to copy. Other weight files are left out: most are the same model again."""
    rewritten = {"config.json", QUANT_CONFIG, INDEX, *checkpoint.shards.by_file()}
    files = [file for file in checkpoint.folder.files() if file not in rewritten]
    left_out = [file for file in files if file.removesuffix(".index.json").endswith(_WEIGHT_FILES)]
    if left_out:
        _warn("not copied, as they are not the model's shards", left_out)
    paths = {file: checkpoint.folder.path(file) for file in files if file not in left_out}
    if pointers := [file for file, path in paths.items() if is_lfs_pointer(path)]:
        _warn("copied as Git LFS pointers, since `git lfs pull` has not fetched them", pointers)
    return paths


def _warn(what: str, files: list[str]) -> None:
    _log.warning("%s: %s", what, printable(", ".join(files)))


def _write_shards(
    checkpoint: Checkpoint,
    readers: dict[int, MoEReader],
    reports: dict[int, LayerReport],
    method: str,
    folder: Path,
    bar: "tqdm[Any]",
) -> set[str]:
    """Returns the modules whose matrices were only copied."""
    shards, files = checkpoint.shards, checkpoint.shards.by_file()
    layer_of = {name: layer for layer, reader in readers.items() for name in reader.tensors}
    file_of: dict[str, str] = {}
    others = FP8Source(checkpoint)
    # Latent projections are read in the experts' order, and those are written as [N, K].
    latent = (at for reader in readers.values() for at in reader.layout.latent.values())
    transposed = {at.weight for at in latent if at.transposed}
    is_split, total_size, skipped = len(files) > 1, 0, set()
    for number, (source, names) in enumerate(files.items(), 1):
        # A job keeps its source file mapped, so only the layers in this shard get jobs.
        jobs = defaultdict(list)
        for layer in sorted({layer_of[name] for name in names if name in layer_of}):
            for job in chain.from_iterable(map(_jobs, readers[layer].with_images())):
                jobs[job.source.name].append((job, reports[layer]))
        tensors = {entry.name: entry.array() for entry in shards.unlisted(source)}
        for name in names:
            for job, report in jobs[name]:
                tensors |= _run(job, method, report)
            if not jobs[name] and name not in others.scales:
                array = others.array(name)
                tensors[name] = dense(array.T) if name in transposed else array
            bar.update()
        skipped |= {n.rpartition(".")[0] for n, t in tensors.items() if _is_float_weight(n, t)}
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if is_split else SINGLE_FILE
        write_shard(folder / file, tensors)
        file_of |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        shards.close()
    if is_split:
        write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": file_of})
    return skipped


def _is_float_weight(name: str, tensor: NDArray[Any]) -> bool:
    """A module's matrix, or a stack of experts."""
    return tensor.dtype in FLOAT_TYPES and tensor.ndim > (1 if name.endswith(".weight") else 2)


def _jobs(reader: MoEReader) -> Iterator[_Job]:
    first: list[Role] = [role for role in reader.family.projections if role != "down"]
    groups: list[list[Role]] = [first, ["down"]]
    for roles in groups:
        if reader.is_stacked and reader.family.stacks.transposed:
            stack = reader.stack(roles[0])
            yield _Job(stack.name, stack, _common_scale(stack))
        else:
            for expert, tied in enumerate(zip(*map(reader.routed, roles), strict=True)):
                scale = _common_scale(*tied)
                for role, weight in zip(roles, tied, strict=True):
                    yield _Job(reader.expert_name(expert, role), weight, scale)
        tied = tuple(filter(None, map(reader.shared, roles)))
        scale = _common_scale(*tied)
        for role, weight in zip(roles, tied, strict=False):
            yield _Job(reader.shared_name(role), weight, scale)


def _common_scale(*weights: Stored) -> Callable[[], float]:
    """Their global scale, computed lazily: most of a layer's jobs may be in other shards."""
    return cache(partial(codec.global_scale_for, *weights))


def _run(job: _Job, method: str, report: LayerReport) -> dict[str, NDArray[Any]]:
    scale, floats = job.global_scale(), np.asarray(job.source.values)
    if floats.ndim == 2:
        codes, scales, _ = _encode(floats, scale, method, report)
    else:
        experts = [_encode(matrix, scale, method, report) for matrix in floats]
        codes = np.stack([dense(expert.codes.T) for expert in experts])
        scales = np.stack([dense(expert.scales.T) for expert in experts])
    names = Names(job.name)
    tensors: dict[str, NDArray[Any]] = {
        names.weight: codes,
        names.block_scales: scales.view(ml_dtypes.float8_e4m3fn),
        names.multiplier: np.array(scale, np.float32),
    }
    report.bytes_before += floats.size if isinstance(job.source.values, Deferred) else floats.nbytes
    report.bytes_after += sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def _encode(floats: NDArray[Any], scale: float, method: str, report: LayerReport) -> Matrices:
    matrix, exact = codec.encode(floats, scale, method), floats.astype(np.float32)
    report._squared_norm += _sum_of_squares(exact)
    report._squared_error += _sum_of_squares(codec.decode(matrix) - exact)
    return matrix


def _sum_of_squares(matrix: NDArray[np.float32]) -> float:
    return float(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64))


def _write_configs(config: dict[str, Any], skipped: set[str], folder: Path) -> None:
    """Declares the format in both config files, as loaders differ in which they read."""
    producer = {"name": "paddle_moe_ops", "version": __version__}
    common = {"quant_algo": _ALGORITHM, "group_size": BLOCK_SIZE}
    excluded = sorted({"lm_head", *skipped})  # a head that is tied to the embedding has no tensor
    own = common | {"kv_cache_quant_algo": None, "exclude_modules": excluded}
    write_json(folder / QUANT_CONFIG, {"producer": producer, "quantization": own})
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE}
    settings = common | {
        "quant_method": "modelopt",
        "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
        "ignore": excluded,
        "producer": producer,
    }
    # A multimodal model may have declared its FP8 with its text part, whose settings come first.
    parts = {
        key: part | {"quantization_config": settings}
        for key, part in config.items()
        if isinstance(part, dict) and part.get("quantization_config")
    }
    write_json(folder / "config.json", config | parts | {"quantization_config": settings})
