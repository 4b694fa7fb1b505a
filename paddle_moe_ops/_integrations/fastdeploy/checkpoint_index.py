"""Which layers an NVFP4 checkpoint quantizes, and its tensors in the form that FastDeploy loads."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._integrations.fastdeploy.names import layer_of
from paddle_moe_ops._integrations.fastdeploy.restatement import Restatement
from paddle_moe_ops._integrations.fastdeploy.settings import takes_mxfp4
from paddle_moe_ops.checkpoint import codec, fp8, mxfp4
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.matrices import Matrices, read_global_scale, read_weight
from paddle_moe_ops.checkpoint.names import Names
from paddle_moe_ops.checkpoint.shards import FLOATS, INDEX, SINGLE_FILE, Shards

_log = logging.getLogger(__name__)
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_STACKS_SCALES = ("_weight_scale_2", "proj_scale_2", "proj_global_scale")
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
    signs = ("_scale_2", "_global_scale", *(_MXFP4_STACKS if takes_mxfp4() else ()))
    try:
        if not (shards := find_shards(folder)):
            return False
        packed = (name for name in shards if name.endswith("_packed") and takes_mxfp4())
        return any(name.endswith(signs) for name in shards) or "U8" in map(shards.dtype, packed)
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

    def __init__(
        self,
        shards: Shards,
        restatement: Restatement | None = None,
        fp8_block: fp8.Block | None = None,
    ) -> None:
        for name in (name for name in shards if name.endswith("pre_quant_scale")):
            raise CheckpointError(
                f"the checkpoint has {name}: NVFP4_AWQ and NVFP4_SVD are not supported"
            )
        self._shards, self._restatement = shards, restatement
        self._replaced = self._restatement.replaced if self._restatement else set()
        self._nvfp4: set[str] = set()
        self._fp8: set[str] = set()
        self._fp8_block = fp8_block
        self._mxfp4: set[str] = set()
        modules = set()
        for name in (name for name in shards if name not in self._replaced):
            _refuse_stack(shards, name)
            module, _, suffix = name.rpartition(".")
            dtype = shards.dtype(name) if suffix == "weight" else ""
            if (
                suffix == "weight_packed"
                and takes_mxfp4()
                and mxfp4.find(shards, f"{module}.weight")
            ):
                self._mxfp4.add(module)
            elif dtype == "U8" or suffix in ("weight_packed", *_GLOBAL_SCALES):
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
            if layer := self._layer_of(module):
                self._modules.setdefault(layer, set()).add(module)
        self._packed = {layer for layer, held in self._modules.items() if held <= self._nvfp4}

    def layers(self) -> dict[str, StoredLayer]:
        """For each layer that has weights in the files."""
        if self._fp8 and not (self._nvfp4 or self._mxfp4 or self._replaced):
            # Such a folder is not translated, and FastDeploy would cast it without its scales.
            raise CheckpointError(f"{min(self._fp8)}.weight is FP8, in a folder that has no NVFP4")
        restated = dict(_restated_layers(self._restatement)) if self._restatement else {}
        return restated | {
            layer: StoredLayer(True)
            if layer in self._packed
            else StoredLayer(False, _count_experts(modules))
            for layer, modules in self._modules.items()
        }

    def translate(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Gives NVFP4 layers their tensors under ModelOpt's names, and all other layers floats."""
        kept = ((name, tensor) for name, tensor in tensors if name not in self._replaced)
        return restate(self._restatement, self._convert(kept))

    def _layer_of(self, module: str) -> str | None:
        return layer_of(self._restatement.rename(module) if self._restatement else module)

    def _convert(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        decoded = 0
        for name, tensor in tensors:
            module = name.rpartition(".")[0]
            names = Names(f"{module}.weight")
            is_weight = name in (names.weight, names.packed)
            # In a checkpoint that is split by ranks, another rank may have tensors of its own.
            is_known = name in self._shards
            if is_known and name.endswith(_MATRICES):
                self._shards.array(name)  # refuses what a download left unwritten
            if self._layer_of(module) in self._packed:
                if name == names.divisor or (name == names.multiplier and is_known):
                    scale = read_global_scale(self._shards, names.weight)
                    tensor = _on_host(scale.reshape(1)) if name == names.divisor else tensor
                    yield names.multiplier, tensor
                else:
                    yield names.weight if is_weight else name, tensor
            elif not any(module in kind for kind in (self._nvfp4, self._fp8, self._mxfp4)):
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
            return fp8.decode(self._shards, f"{module}.weight", self._fp8_block)
        weight, shape = f"{module}.weight", (rows, 2 * columns)
        if module in self._mxfp4 and (tensors := mxfp4.find(self._shards, weight)):
            matrix = mxfp4.read(self._shards, tensors, shape).values
        else:
            matrix = read_weight(self._shards, weight, shape).values
        assert isinstance(matrix, Matrices)
        return codec.decode(matrix)


def restate(
    restatement: Restatement | None, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that FastDeploy has read from the files, as its models look for them."""
    if restatement is None:
        yield from tensors
        return
    for name, tensor in tensors:
        if name not in restatement.replaced:
            yield restatement.rename(name), tensor
    yield from ((name, _on_host(array)) for name, array in restatement.arrays())


def _restated_layers(restatement: Restatement) -> Iterator[tuple[str, StoredLayer]]:
    for layer in restatement.restated:
        block, count = f"model.layers.{layer}.mlp", restatement.readers[layer].config.num_experts
        yield f"{block}.experts", StoredLayer(restatement.is_pulled(layer), count)
        shared = StoredLayer(restatement.has_nvfp4_shared(layer))
        yield from ((f"{block}.shared_experts.{m}", shared) for m in ("up_gate_proj", "down_proj"))


def _refuse_stack(shards: Shards, name: str) -> None:
    """One that was not restated. gpt-oss, whose router alone has a bias, has its own loader."""
    block = name.partition(".experts.")[0]
    if name.endswith(_STACKS_SCALES) and f"{block}.router.bias" not in shards:
        raise CheckpointError(
            f"the checkpoint has {name}, but NVFP4 experts that are stacked in one tensor need a "
            "family that paddle_moe_ops knows, and one folder for all the ranks"
        )


def _count_experts(modules: set[str]) -> int:
    """Refuses an expert that lacks a projection, which FastDeploy's own method leaves as zeros."""
    found = [match.groups() for match in map(_OF_EXPERT.fullmatch, modules) if match]
    stems, numbers, projections = (sorted({parts[i] for parts in found}) for i in range(3))
    for module in map(".".join, product(stems, numbers, projections)):
        if module not in modules:
            raise CheckpointError(f"the checkpoint lacks {module}.weight")
    return len(numbers)


def _on_host(array: NDArray[Any]) -> Tensor:
    return paddle.to_tensor(np.asarray(array, order="C"), place=paddle.CPUPlace())
