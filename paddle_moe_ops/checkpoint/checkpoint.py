"""A Hugging Face folder that holds an MoE model."""

import os
import re
from collections import defaultdict
from typing import NamedTuple

from paddle_moe_ops.checkpoint.config import architecture_of
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.formats import Format
from paddle_moe_ops.checkpoint.shards import Shards


class Block(NamedTuple):
    """The feed-forward block of a layer."""

    name: str
    tensors: list[str]  # their names after the block's


class Checkpoint:
    """Reads the configs and the list of tensors, and refuses another family or format by name.

    Args:
        revision: a hub id's branch, tag or commit. It is resolved once, here.

    Attributes:
        config: the content of config.json.
        is_quantized: whether any weight is quantized. If so, float weights stay floats.
    """

    def __init__(
        self, folder_or_hub_id: str | os.PathLike[str], *, revision: str | None = None
    ) -> None:
        self.folder = Folder(folder_or_hub_id, revision)
        self.config = self.folder.read_json("config.json")
        self.architecture = architecture_of(self.config)
        self.format = Format(self.folder, self.config)
        self.shards = Shards(self.folder)
        self.is_quantized = self.format.name is not None or any(
            name.endswith("weight_scale") for name in self.shards
        )
        self._blocks = self._find_blocks()

    def moe_layers(self) -> list[int]:
        return sorted(layer for layer, block in self._blocks.items() if self._is_moe(block))

    def _moe_block(self, layer: int) -> Block:
        block = self._blocks.get(layer)
        if block and self._is_moe(block):
            return block
        known = f"the MoE layers are {describe_layers(self.moe_layers())}"
        if block and any(name.startswith("down_proj.") for name in block.tensors):
            raise CheckpointError(f"layer {layer} of {self.folder.name} is a dense MLP; {known}")
        raise CheckpointError(f"{self.folder.name} has no MoE in layer {layer}; {known}")

    def _find_blocks(self) -> dict[int, Block]:
        family = self.architecture.family
        prefixes = "|".join(map(re.escape, family.prefixes))
        pattern = re.compile(rf"((?:{prefixes})\.(\d{{1,9}})\.{family.block})\.(.+)", re.DOTALL)
        tensors = defaultdict(list)
        for match in filter(None, map(pattern.fullmatch, self.shards)):
            tensors[int(match[2]), match[1]].append(match[3])
        blocks: dict[int, Block] = {}
        for (layer, name), names in tensors.items():
            if layer in blocks:
                raise CheckpointError(
                    f"{self.folder.name} has both {blocks[layer].name} and {name}"
                )
            blocks[layer] = Block(name, names)
        return blocks

    def _is_moe(self, block: Block) -> bool:
        # Any one MoE tensor counts, so that a block that lacks others is reported as damaged.
        family = self.architecture.family
        parts = (family.router, family.stacks.gate_up, family.stacks.down, "experts.")
        return any(name.startswith(parts) for name in block.tensors)


def as_checkpoint(source: str | os.PathLike[str] | Checkpoint, revision: str | None) -> Checkpoint:
    if not isinstance(source, Checkpoint):
        return Checkpoint(source, revision=revision)
    if revision is not None:
        raise TypeError("a Checkpoint has chosen its commit: give revision to its constructor")
    return source


def describe_layers(layers: list[int]) -> str:
    """Sorted numbers in runs: "1, 3-60"."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][-1] == layer - 1:
            runs[-1][1:] = [layer]
        else:
            runs.append([layer])
    return ", ".join("-".join(map(str, run)) for run in runs) or "none"
