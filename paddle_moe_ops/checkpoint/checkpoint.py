"""A Hugging Face folder that holds an MoE model."""

import os

from paddle_moe_ops.checkpoint.blocks import Block, find_blocks
from paddle_moe_ops.checkpoint.by_layer import count_layers
from paddle_moe_ops.checkpoint.config import architecture_of, family_of, language_model
from paddle_moe_ops.checkpoint.errors import CheckpointError, two_readings
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.formats import Format
from paddle_moe_ops.checkpoint.shards import Shards

_SIGNS_OF_4_BITS = ("_packed", "weight_scale_2", "proj_scale_2", "global_scale")


class Checkpoint:
    """Reads the configs and the list of tensors, and refuses another family or format by name.

    Args:
        revision: a hub id's branch, tag or commit. It is resolved once, here.

    Attributes:
        config: the content of config.json.
        architecture: the family, and the settings of the first MoE layer.
        is_quantized: whether any weight is quantized. If so, float weights stay floats. Block FP8
            does not count: like floats, it is a source to quantize.
    """

    def __init__(
        self, folder_or_hub_id: str | os.PathLike[str], *, revision: str | None = None
    ) -> None:
        self.folder = Folder(folder_or_hub_id, revision)
        self.config = self.folder.read_json("config.json")
        _, family = family_of(self.config)
        self.format = Format(self.folder, self.config)
        self.shards = Shards(self.folder)
        self.is_quantized = any(name.endswith(_SIGNS_OF_4_BITS) for name in self.shards)
        if not self.format.fp8_block:
            has_scales = any(name.endswith("weight_scale") for name in self.shards)
            self.is_quantized |= has_scales or self.format.name is not None
        self._blocks = find_blocks(self.shards, family, count_layers(language_model(self.config)))
        first = min(self.moe_layers() + self.draft_layers(), default=0)
        self.architecture = architecture_of(self.config, first)

    def moe_layers(self) -> list[int]:
        """The numbers of the MoE layers in the model's own list of layers."""
        return self._layers(drafts=False)

    def draft_layers(self) -> list[int]:
        """Those of the MoE layers under a prefix such as `mtp.`, which follow the model's last."""
        return self._layers(drafts=True)

    def _layers(self, drafts: bool) -> list[int]:
        blocks = ((layer, rivals[0]) for layer, rivals in self._blocks.items())
        return sorted(layer for layer, block in blocks if block.is_moe and block.is_draft == drafts)

    def _moe_block(self, layer: int) -> Block:
        blocks = self._blocks.get(layer, [])
        if blocks and blocks[0].is_moe:
            if len(blocks) > 1:
                raise two_readings(f"layer {layer}", blocks[0].name, blocks[1].name)
            return blocks[0]
        known = f"the MoE layers are {describe_layers(self.moe_layers())}"
        if drafts := self.draft_layers():
            known += f", and the draft layers {describe_layers(drafts)}"
        if any(name.startswith("down_proj.") for block in blocks for name in block.tensors):
            raise CheckpointError(f"layer {layer} of {self.folder.name} is a dense MLP; {known}")
        raise CheckpointError(f"{self.folder.name} has no MoE in layer {layer}; {known}")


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
