"""The loader of gpt-oss's experts, which the files hold as one stack for each projection.

These are pulled from the files, as `NVFP4MoE.from_pretrained` does. FastDeploy would deliver whole
stacks, and would split them among ranks without regard to blocks of scales. The layer has no
parameter for them, so FastDeploy's loader passes over them.
"""

from pathlib import Path
from typing import Any

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._integrations.fastdeploy.names import title_of
from paddle_moe_ops._integrations.fastdeploy.settings import setting
from paddle_moe_ops._integrations.fastdeploy.weight_loader import release_free_chunks
from paddle_moe_ops._weights.block import submodules_of
from paddle_moe_ops._weights.block_loader import BlockLoader
from paddle_moe_ops._weights.sharding import Sharding, even_share
from paddle_moe_ops._weights.store import WeightStore
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.reader import MoEReader


def is_for(layer: Any) -> bool:
    """Whether this is gpt-oss's `FusedMoE`, inside FastDeploy."""
    is_oai = getattr(layer, "activation", None) == "swigluoai"
    return is_oai and bool(setting(layer, "model_config.model"))


class StacksLoader:
    """Checks the headers now, and reads this rank's share in `finish`.

    The share is NVFP4, MXFP4, which is converted, or 16-bit, which is quantized.
    """

    def __init__(self, layer: Any) -> None:
        folder, title = setting(layer, "model_config.model"), title_of(layer)
        if Path(folder, "rank0").is_dir():
            raise CheckpointError(f"{title} is stacked, and so cannot come from a folder per rank")
        self._reader = MoEReader(Checkpoint(folder), layer.layer_idx)
        c = self._reader.stored_config()
        self._reader.checkpoint.shards.close()
        built = layer.activation, layer.with_bias, layer.num_experts, layer.hidden_size
        if built != (stored := (c.activation, c.expert_biases, c.num_experts, c.hidden_size)):
            raise CheckpointError(
                f"FastDeploy gave {title} the activation, biases, experts and width {built}, "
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
        first = layer.expert_id_offset
        self._sharding = Sharding(
            experts=range(first, first + layer.num_local_experts),
            channels=even_share(blocks, layer.tp_rank, layer.tp_size, unit=BLOCK_SIZE),
        )
        self._block = submodules_of(c, self._sharding, w4a4=False)

    def finish(self) -> F.PackedExperts:
        store = WeightStore({"experts": self._block.experts})
        BlockLoader(self._block, self._sharding, self._reader).fill_experts(store)
        self._reader.checkpoint.shards.close()
        release_free_chunks()
        packed: F.PackedExperts = store.weights()["experts"]
        return packed
