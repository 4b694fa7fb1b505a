"""The loader of experts that FastDeploy cannot deliver: gpt-oss's, and those in another layout.

These are pulled from the files, as `NVFP4MoE.from_pretrained` does. FastDeploy would deliver whole
stacks, and would split them among ranks without regard to blocks of scales. The layer has no
parameter for them, so FastDeploy's loader passes over them.
"""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._integrations.fastdeploy.names import is_for_images, number_of, title_of
from paddle_moe_ops._integrations.fastdeploy.restatement import restatement_of
from paddle_moe_ops._integrations.fastdeploy.settings import setting
from paddle_moe_ops._integrations.fastdeploy.weight_loader import release_free_chunks
from paddle_moe_ops._weights.block import submodules_of
from paddle_moe_ops._weights.block_loader import BlockLoader
from paddle_moe_ops._weights.sharding import Sharding, even_share
from paddle_moe_ops._weights.store import WeightStore
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.reader import MoEReader


def is_for(layer: Any) -> bool:
    """Whether this `FusedMoE`, inside FastDeploy, is gpt-oss's or has its experts restated."""
    if not (folder := setting(layer, "model_config.model")):
        return False
    if getattr(layer, "activation", None) == "swigluoai":
        return True
    restatement = restatement_of(folder)
    return restatement is not None and restatement.is_pulled(number_of(layer))


class PullingLoader:
    """Checks the headers now, and reads this rank's share in `finish`.

    The share is NVFP4, MXFP4, which is converted, or floats, which `method` quantizes.
    """

    def __init__(self, layer: Any, method: str, precision: str) -> None:
        self._method = method
        folder, title = setting(layer, "model_config.model"), title_of(layer)
        if Path(folder, "rank0").is_dir():
            raise CheckpointError(f"{title} is stacked, and so cannot come from a folder per rank")
        restatement, number = restatement_of(folder), number_of(layer)
        known = restatement and restatement.readers.get(number)
        self._reader = copy(known or MoEReader(Checkpoint(folder), number))
        c, first = self._reader.stored_config(), layer.expert_id_offset
        if self._reader.images and is_for_images(layer):
            self._reader, c, first = copy(self._reader.images), c.of_images(), first - c.num_experts
        c = replace(c, num_shared_experts=0, shared_gate=False)  # which are FastDeploy's
        self._reader.checkpoint.shards.close()
        activation = "silu" if layer.activation == "swiglu" else layer.activation
        built = activation, layer.with_bias, layer.hidden_size
        if built != (stored := (c.activation, c.expert_biases, c.hidden_size)):
            raise CheckpointError(
                f"FastDeploy gave {title} the activation, biases and width {built}, "
                f"but config.json has {stored}"
            )
        if "experts" in c.unquantized:
            raise CheckpointError(f"{title} is a 16-bit stack, in a checkpoint that is quantized")
        if c.num_experts % layer.ep_size:
            raise ValueError(f"{layer.ep_size} ranks cannot share {c.num_experts} experts equally")
        blocks = c.intermediate_size // BLOCK_SIZE
        if blocks < layer.tp_size:
            raise ValueError(
                f"{title} has only {blocks} blocks of {BLOCK_SIZE} channels "
                f"for {layer.tp_size} ranks to share"
            )
        self._sharding = Sharding(
            experts=range(first, first + c.num_experts // layer.ep_size),
            channels=even_share(blocks, layer.tp_rank, layer.tp_size, unit=BLOCK_SIZE),
        )
        self._block = submodules_of(c, self._sharding, precision)

    def finish(self) -> F.PackedExperts:
        store = WeightStore({"experts": self._block.experts})
        BlockLoader(self._block, self._sharding, self._reader, self._method).fill_experts(store)
        self._reader.checkpoint.shards.close()
        release_free_chunks()
        packed: F.PackedExperts = store.weights()["experts"]
        return packed
