"""From a 16-bit checkpoint to the bytes and layout of ModelOpt's weight-only export.

As there, gate and up share a global scale: other loaders read only one of the two.
"""

import json
import logging
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from paddle_moe_ops import __version__
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint import codec
from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.formats import QUANT_CONFIG
from paddle_moe_ops.checkpoint.matrices import Matrices, Names, Stored
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.shards import (
    FLOATS,
    INDEX,
    SINGLE_FILE,
    Entry,
    as_float32,
    write_shard,
)
from paddle_moe_ops.checkpoint.transpose import dense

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
    source: str | os.PathLike[str], destination: str | os.PathLike[str], *, progress: bool = False
) -> dict[int, LayerReport]:
    """Quantize the routed and shared experts of `source`, a folder or Hugging Face id.

    Other tensors and files are copied. `destination` must be new or empty, and a failure leaves it
    so. Works a shard at a time, on Paddle's current device.
    """
    checkpoint = Checkpoint(source)
    if checkpoint.is_quantized:
        raise CheckpointError(f"{checkpoint.folder.name} is quantized already")
    readers = {layer: MoEReader(checkpoint, layer) for layer in checkpoint.moe_layers()}
    if not readers:
        raise CheckpointError(f"{checkpoint.folder.name} has no MoE layer")
    for reader in readers.values():
        reader.small_tensors()  # which are only copied, but without which the result is no use
    reports = {layer: LayerReport() for layer in readers}
    others = _other_files(checkpoint)
    with _staged(Path(destination)) as folder:
        for file, path in others.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / file)
        with tqdm(total=len(checkpoint.shards), unit=" tensors", disable=not progress) as bar:
            skipped = _write_shards(checkpoint, readers, reports, folder, bar)
        _write_configs(checkpoint.config, skipped, folder)
    return reports


def _other_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """Those to copy. Weights outside the shards are mostly the same model in another format."""
    rewritten = {"config.json", QUANT_CONFIG, INDEX, *checkpoint.shards.by_file()}
    files = [file for file in checkpoint.folder.files() if file not in rewritten]
    left_out = [file for file in files if file.removesuffix(".index.json").endswith(_WEIGHT_FILES)]
    if left_out:
        _log.warning("not copied, as they are not the model's shards: %s", ", ".join(left_out))
    return {file: checkpoint.folder.path(file) for file in files if file not in left_out}


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A folder whose files move to `destination` at the end, or else are removed.

    It lies inside, since `destination` may be a mount point or the current directory.
    """
    is_new = not destination.exists()
    if not is_new and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists: give a new or an empty folder")
    folder = destination / ".incomplete"
    folder.mkdir(parents=True)
    moved: list[Path] = []
    try:
        yield folder
        # No loader takes a folder without config.json.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
            moved.append(path.rename(destination / path.name))
    except BaseException:
        for path in reversed(moved):
            path.rename(folder / path.name)
        shutil.rmtree(folder)
        if is_new:
            destination.rmdir()
        raise
    folder.rmdir()


def _write_shards(
    checkpoint: Checkpoint,
    readers: dict[int, MoEReader],
    reports: dict[int, LayerReport],
    folder: Path,
    bar: "tqdm[Any]",
) -> set[str]:
    """Returns the modules whose matrices were only copied."""
    shards, files = checkpoint.shards, checkpoint.shards.by_file()
    file_of: dict[str, str] = {}
    is_split, total_size, skipped = len(files) > 1, 0, set()
    for number, (source, names) in enumerate(files.items(), 1):
        # Jobs hold views of the files. Planning again for each shard lets the others be unmapped.
        jobs = defaultdict(list)
        for layer, reader in readers.items():
            if any(name.startswith(f"{reader.block}.") for name in names):
                for job in _jobs(reader):
                    jobs[job.source.name].append((job, reports[layer]))
        entries = shards.unlisted(source)
        for name in names:
            for job, report in jobs[name]:
                entries |= _run(job, report)
            if not jobs[name]:
                entries[name] = shards.entry(name)
            bar.update()
        skipped |= {
            name.rpartition(".")[0] for name, e in entries.items() if _is_float_weight(name, e)
        }
        file = f"model-{number:05}-of-{len(files):05}.safetensors" if is_split else SINGLE_FILE
        write_shard(folder / file, entries)
        file_of |= dict.fromkeys(entries, file)
        total_size += sum(len(entry.data) for entry in entries.values())
        shards.close()
    if is_split:
        _write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": file_of})
    return skipped


def _is_float_weight(name: str, entry: Entry) -> bool:
    """A module's matrix, or a stack of experts."""
    return entry.dtype in FLOATS and len(entry.shape) > (1 if name.endswith(".weight") else 2)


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
        yield from (_Job(weight.name, weight, scale) for weight in tied)


def _common_scale(*weights: Stored) -> Callable[[], float]:
    """Found on first use, as most of a layer's jobs may belong to other shards."""
    return cache(partial(codec.global_scale_for, *weights))


def _run(job: _Job, report: LayerReport) -> dict[str, Entry]:
    scale, floats = job.global_scale(), np.asarray(job.source.values)
    if floats.ndim == 2:
        codes, scales, _ = _encode(floats, scale, report)
    else:
        experts = [_encode(matrix, scale, report) for matrix in floats]
        codes = np.stack([dense(expert.codes.T) for expert in experts])
        scales = np.stack([dense(expert.scales.T) for expert in experts])
    names = Names(job.name)
    entries = {
        names.weight: _entry("U8", codes),
        names.block_scales: _entry("F8_E4M3", scales),
        names.multiplier: _entry("F32", np.array(scale, np.float32)),
    }
    report.bytes_before += floats.nbytes
    report.bytes_after += sum(len(entry.data) for entry in entries.values())
    return entries


def _encode(floats: NDArray[Any], scale: float, report: LayerReport) -> Matrices:
    matrix, exact = codec.encode(floats, scale), as_float32(floats)
    report._squared_norm += _sum_of_squares(exact)
    report._squared_error += _sum_of_squares(codec.decode(matrix) - exact)
    return matrix


def _sum_of_squares(matrix: NDArray[np.float32]) -> float:
    return float(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64))


def _entry(dtype: str, array: NDArray[Any]) -> Entry:
    return Entry(dtype, array.shape, array.ravel().view(np.uint8))


def _write_configs(config: dict[str, Any], skipped: set[str], folder: Path) -> None:
    """Loaders differ in which of the two files they read."""
    producer = {"name": "paddle_moe_ops", "version": __version__}
    common = {"quant_algo": _ALGORITHM, "group_size": BLOCK_SIZE}
    excluded = sorted({"lm_head", *skipped})  # which has no tensor if it is tied to the embedding
    own = common | {"kv_cache_quant_algo": None, "exclude_modules": excluded}
    _write_json(folder / QUANT_CONFIG, {"producer": producer, "quantization": own})
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE}
    settings = common | {
        "quant_method": "modelopt",
        "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
        "ignore": excluded,
        "producer": producer,
    }
    _write_json(folder / "config.json", config | {"quantization_config": settings})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with path.open("x") as file:
        json.dump(content, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
