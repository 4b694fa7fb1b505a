"""Which layers an NVFP4 checkpoint quantizes, and its tensors in the form that FastDeploy loads."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._integrations.fastdeploy.names import layer_of
from paddle_moe_ops._integrations.fastdeploy.settings import takes_mxfp4
from paddle_moe_ops.checkpoint import codec, fp8
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.matrices import Matrices, Names, read_global_scale, read_weight
from paddle_moe_ops.checkpoint.shards import FLOATS, INDEX, SINGLE_FILE, Shards

_log = logging.getLogger(__name__)
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_MATRICES = (".weight", ".weight_packed", ".weight_scale")
_OF_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_MXFP4_STACKS = (".experts.gate_up_proj_blocks", ".experts.down_proj_blocks")


def find_shards(folder: str | os.PathLike[str]) -> Shards | None:
    """None if there are no safetensors. A checkpoint that is split by ranks gives rank 0's."""
    for place in (Path(folder), Path(folder, "rank0")):
        if (place / INDEX).is_file() or (place / SINGLE_FILE).is_file():
            return Shards(Folder(place))
    return None


def holds_nvfp4(folder: str | os.PathLike[str]) -> bool:
    """Or MXFP4 that the plugin is to convert."""
    signs = _GLOBAL_SCALES + (_MXFP4_STACKS if takes_mxfp4() else ())
    try:
        return any(name.endswith(signs) for name in find_shards(folder) or ())
    except CheckpointError:
        return False  # whether it can be read is for FastDeploy to say


def require_downloaded(folder: str | os.PathLike[str]) -> None:
    """Refuses a 16-bit checkpoint in which a stopped download has left zeros."""
    if shards := find_shards(folder):
        for name in shards:
            if shards.dtype(name) in FLOATS:
                shards.array(name)


class StoredLayer(NamedTuple):
    """What the files have for one layer. Plain data, as FastDeploy copies configs deeply."""

    is_nvfp4: bool  # whether all of its matrices are
    experts: int = 0  # how many the files have. Counted only for a layer that is not NVFP4


class CheckpointIndex:
    """Decides what is NVFP4 from the tensors that the files hold.

    The config's list of exclusions cannot: it names modules that FastDeploy merges or renames.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._nvfp4: set[str] = set()
        self._fp8: set[str] = set()
        modules = set()
        for name in shards:
            if reason := _why_unsupported(shards, name):
                raise CheckpointError(f"the checkpoint has {name}: {reason}")
            module, _, suffix = name.rpartition(".")
            dtype = shards.dtype(name) if suffix == "weight" else ""
            if dtype == "U8" or suffix in ("weight_packed", *_GLOBAL_SCALES):
                self._nvfp4.add(module)
            elif dtype.startswith("F8"):
                self._fp8.add(module)
            elif not dtype:
                continue
            elif dtype not in FLOATS and Names(name).block_scales in shards:
                # FastDeploy would take the integers for the weights, and pass over the scales.
                raise CheckpointError(f"{name} is {dtype}, but only FP8 can be read beside NVFP4")
            modules.add(module)
        self._modules: dict[str, set[str]] = {}  # by layer
        for module in modules:
            if not Names(f"{module}.weight").is_in(shards):
                raise CheckpointError(f"{module}.weight is missing, though its scales are there")
            if layer := layer_of(module):
                self._modules.setdefault(layer, set()).add(module)
        self._packed = {layer for layer, held in self._modules.items() if held <= self._nvfp4}

    def layers(self) -> dict[str, StoredLayer]:
        """For each layer that has weights in the files."""
        if self._fp8 and not self._nvfp4:
            # Such a folder is not translated, and FastDeploy would cast it without its scales.
            raise CheckpointError(f"{min(self._fp8)}.weight is FP8, in a folder that has no NVFP4")
        return {
            layer: StoredLayer(True)
            if layer in self._packed
            else StoredLayer(False, _count_experts(modules))
            for layer, modules in self._modules.items()
        }

    def translate(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Gives NVFP4 layers their tensors under ModelOpt's names, and all other layers floats."""
        decoded = 0
        for name, tensor in tensors:
            module = name.rpartition(".")[0]
            names = Names(f"{module}.weight")
            is_weight = name in (names.weight, names.packed)
            # In a checkpoint that is split by ranks, another rank may have tensors of its own.
            is_known = name in self._shards
            if is_known and name.endswith(_MATRICES):
                self._shards.array(name)  # refuses what a download left unwritten
            if layer_of(module) in self._packed:
                if name == names.divisor or (name == names.multiplier and is_known):
                    scale = read_global_scale(self._shards, names.weight)
                    tensor = _on_host(scale.reshape(1)) if name == names.divisor else tensor
                    yield names.multiplier, tensor
                else:
                    yield names.weight if is_weight else name, tensor
            elif module not in self._nvfp4 and module not in self._fp8:
                yield name, tensor
            elif is_weight:
                decoded += 1
                yield names.weight, _on_host(self._decode(module, *tensor.shape))
            elif name not in names.all():
                yield name, tensor
        if decoded:
            _log.info("%d quantized matrices were decoded for layers that need floats", decoded)

    def _decode(self, module: str, rows: int, columns: int) -> NDArray[np.float32]:
        if module in self._fp8:
            return fp8.decode(self._shards, f"{module}.weight")
        matrix = read_weight(self._shards, f"{module}.weight", (rows, 2 * columns)).values
        assert isinstance(matrix, Matrices)
        return codec.decode(matrix)


def _why_unsupported(shards: Shards, name: str) -> str | None:
    if name.endswith("pre_quant_scale"):
        return "NVFP4_AWQ and NVFP4_SVD are not supported"
    # gpt-oss, whose block alone has a bias on its router, has a loader of its own.
    block = name.partition(".experts.")[0]
    if name.endswith("_weight_scale_2") and f"{block}.router.bias" not in shards:
        return "of NVFP4 experts that are stacked in one tensor, only gpt-oss's can be loaded"
    return None


def _count_experts(modules: set[str]) -> int:
    """Refuses an expert that lacks a projection, which FastDeploy's own method leaves as zeros."""
    found = [match.groups() for match in map(_OF_EXPERT.fullmatch, modules) if match]
    stems, numbers, projections = (sorted({parts[i] for parts in found}) for i in range(3))
    for module in map(".".join, product(stems, numbers, projections)):
        if module not in modules:
            raise CheckpointError(f"the checkpoint lacks {module}.weight")
    return len(numbers)


def _on_host(array: NDArray[np.floating]) -> Tensor:
    return paddle.to_tensor(array, place=paddle.CPUPlace())
