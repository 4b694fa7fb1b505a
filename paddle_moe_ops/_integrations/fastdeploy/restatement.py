"""A checkpoint in any layout, as the tensors that FastDeploy's models look for.

Those models know one prefix, one name for the router, and experts one by one with gate and up
apart. They pass over any other tensor. A block in another layout is read as `NVFP4MoE` reads it.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.blocks import BLOCK_NAMES
from paddle_moe_ops.checkpoint.by_layer import EXPERT_COUNT, EXPERT_WIDTH
from paddle_moe_ops.checkpoint.config import language_model
from paddle_moe_ops.checkpoint.families import PROJECTIONS
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.load import floats_of
from paddle_moe_ops.checkpoint.matrices import Matrices
from paddle_moe_ops.checkpoint.names import Location
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.checkpoint.registry import find_family
from paddle_moe_ops.checkpoint.shards import INDEX, SINGLE_FILE

Arrays = Iterator[tuple[str, NDArray[Any]]]

_BIAS = "e_score_correction_bias"
_BLOCK = re.compile(rf"^(model\.layers\.\d+)\.(?:{'|'.join(BLOCK_NAMES)})\.")


class Restatement:
    """Refuses the blocks that `MoEReader` refuses by their tensors' names.

    Attributes:
        readers: of each MoE layer.
        restated: the layers whose blocks are not as FastDeploy expects them.
        replaced: the tensors of those blocks.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        layers = checkpoint.moe_layers()
        self._config = language_model(checkpoint.config)
        self.readers = {layer: MoEReader(checkpoint, layer) for layer in layers}
        prefixes = {checkpoint._moe_block(layer).prefix for layer in layers}
        self._roots = {prefix.removesuffix("layers.") for prefix in prefixes}
        self._layers = re.compile(rf"^(?:{_any_of(prefixes)})(?=\d)")
        self._ends = re.compile(rf"^(?:{_any_of(self._roots)})(embed_tokens|norm)\.")
        self.restated = [layer for layer in layers if not self._is_plain(layer)]
        self.replaced = {name for layer in self.restated for name in self.readers[layer].tensors}
        for layer in self.restated:
            self._require_room(layer)
        checkpoint.shards.close()

    def rename(self, name: str) -> str:
        """With FastDeploy's prefix, and its name for a block."""
        name = self._ends.sub(r"model.\1.", self._layers.sub("model.layers.", name))
        owner, is_head, _ = name.partition("lm_head.")
        if is_head and any(root.startswith(owner) for root in self._roots):  # not a draft's head
            return name.removeprefix(owner)
        return _BLOCK.sub(r"\1.mlp.", name)

    def is_pulled(self, layer: int) -> bool:
        """Whether the plugin reads the routed experts itself. If not, they arrive as floats."""
        reader = self.readers.get(layer)
        if reader is None or layer not in self.restated:
            return False
        floats = {"experts", "image_experts"}.intersection(reader.stored_config().unquantized)
        is_quantized = reader.checkpoint.is_quantized
        return reader.family.expert_biases or (
            not floats and (is_quantized or self._is_resized(layer))
        )

    def has_nvfp4_shared(self, layer: int) -> bool:
        """Whether the shared MLP of a restated block arrives as NVFP4, and not as floats."""
        c = (reader := self.readers[layer]).stored_config()
        is_quantized = reader.checkpoint.is_quantized and "shared_experts" not in c.unquantized
        return is_quantized and not c.row_scales

    def arrays(self) -> Arrays:
        """What stands for `replaced`."""
        for layer in self.restated:
            reader = self.readers[layer]
            for part in (self._routing, self._shared, self._float_experts):
                yield from ((f"model.layers.{layer}.mlp.{n}", array) for n, array in part(layer))
            reader.checkpoint.shards.close()

    def _routing(self, layer: int) -> Arrays:
        """A pruned layer's router is padded to the model's size. Routing ignores the padding."""
        reader = self.readers[layer]
        padding = (0, self._of_model(EXPERT_COUNT, reader.config.num_experts) - len(reader.kept))
        for part, name in zip(reader.with_images(), _routers(reader), strict=False):
            router = np.pad(part.router().astype(np.float32), (padding, (0, 0)))
            yield name, router.T if reader.images else router
        if (bias := reader.router_bias()) is not None:
            yield "router.bias", np.pad(bias, padding)
        biases = [part.correction_bias() for part in reader.with_images()]
        if rows := [np.pad(bias, padding) for bias in biases if bias is not None]:
            name = _correction_bias(reader)
            yield name, rows[0] if name.startswith("gate.") else np.stack(rows)

    def _shared(self, layer: int) -> Arrays:
        for role, module in PROJECTIONS.items():
            if weight := self.readers[layer].shared(role):
                name = f"shared_experts.{module}.weight"
                if self.has_nvfp4_shared(layer):
                    assert isinstance(weight.values, Matrices)
                    names = name, f"{name}_scale", f"{name}_scale_2"
                    yield from zip(names, weight.values, strict=True)
                else:
                    yield name, floats_of(weight).astype(np.float32)

    def _float_experts(self, layer: int) -> Arrays:
        if self.is_pulled(layer):
            return
        for role, module in PROJECTIONS.items():
            weights = (w for part in self.readers[layer].with_images() for w in part.routed(role))
            for number, weight in enumerate(weights):
                yield f"experts.{number}.{module}.weight", floats_of(weight).astype(np.float32)

    def _of_model(self, spellings: tuple[str, ...], otherwise: int) -> int:
        """A size with which FastDeploy builds every layer."""
        sizes = (self._config.get(key) for key in spellings)
        return next((size for size in sizes if isinstance(size, int)), otherwise)

    def _is_resized(self, layer: int) -> bool:
        c = self.readers[layer].config
        own = {EXPERT_COUNT: c.num_experts, EXPERT_WIDTH: c.intermediate_size}
        return any(self._of_model(spellings, size) != size for spellings, size in own.items())

    def _is_plain(self, layer: int) -> bool:
        reader, block = self.readers[layer], f"model.layers.{layer}.mlp."
        layout, family = reader.layout, reader.family

        def is_at(at: Location, name: str, transposed: bool = False) -> bool:
            is_alone = at.parts == 1 and at.transposed == transposed
            return is_alone and self.rename(at.weight) == block + name

        checks = [not self._is_resized(layer)]
        for part, name in zip(reader.with_images(), _routers(reader), strict=False):
            checks.append(is_at(part.layout.router, name, transposed=family.image_experts))
        if family.correction_bias:
            stored = layout.correction_bias(family.correction_bias)
            checks.append(self.rename(stored) == block + _correction_bias(reader))
        for role, at in layout.shared.items():
            checks.append(is_at(at, f"shared_experts.{PROJECTIONS[role]}.weight"))
        if family.expert_biases:  # gpt-oss, whose experts the plugin reads in any case
            stack = self.rename(layout.expert(0, "up").weight)
            return all(checks) and stack == f"{block}experts.gate_up_proj"
        for role in family.projections:
            checks.append(is_at(layout.expert(0, role), f"experts.0.{PROJECTIONS[role]}.weight"))
        return all(checks) and not (reader.checkpoint.format.allows_mxfp4 and reader.has_mxfp4())

    def _require_room(self, layer: int) -> None:
        reader = self.readers[layer]
        c = reader.config
        if c.num_experts > (count := self._of_model(EXPERT_COUNT, c.num_experts)):
            raise CheckpointError(
                f"{reader.block} has {c.num_experts} experts, but FastDeploy makes every router "
                f"for the model's {count}: give config.json the largest number of any layer"
            )
        width = self._of_model(EXPERT_WIDTH, c.intermediate_size)
        if c.num_shared_experts and c.intermediate_size != width:
            raise CheckpointError(
                f"the experts of {reader.block} are {c.intermediate_size} wide, but FastDeploy "
                f"makes the shared ones of every layer for the model's {width}"
            )


def _any_of(names: set[str]) -> str:
    return "|".join(map(re.escape, names))


def _routers(reader: MoEReader) -> list[str]:
    """FastDeploy's names for the router of text tokens, and for that of image tokens."""
    return ["router.weight" if reader.config.router_bias else "gate.weight", "gate.weight_1"]


def _correction_bias(reader: MoEReader) -> str:
    own = str(reader.family.correction_bias)
    return own if own == f"moe_statics.{_BIAS}" else f"gate.{_BIAS}"


@cache
def restatement_of(folder: str) -> Restatement | None:
    """None for what only FastDeploy reads: another family, Paddle's format, a folder per rank."""
    has_shards = any(Path(folder, file).is_file() for file in (INDEX, SINGLE_FILE))
    if not (has_shards and Path(folder, "config.json").is_file()):
        return None
    if not find_family(str(language_model(Folder(folder).read_json("config.json"))["model_type"])):
        return None
    checkpoint = Checkpoint(folder)
    if not checkpoint.moe_layers() or any(name.startswith("ernie.") for name in checkpoint.shards):
        return None
    return Restatement(checkpoint)
