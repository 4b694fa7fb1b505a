"""Finding each layer's feed-forward block among a checkpoint's tensors, under any prefix."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from paddle_moe_ops.checkpoint.families import Family

BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn", "moe")
_MOE_PARTS = ("experts.", "gate.weight", "router.", "input_linear.", "text_moe.", "vision_moe.")
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|draft)")
_TOWER = re.compile(r"vision|visual|audio|sound")  # an encoder beside the language model


class Block(NamedTuple):
    """The feed-forward block of a layer."""

    name: str
    tensors: list[str]  # their names after the block's
    prefix: str  # what precedes the layer's number, such as "model.layers."
    is_moe: bool

    @property
    def is_draft(self) -> bool:
        """Whether it is in a list of draft layers, which count from 0 again."""
        return bool(_DRAFT.search(self.prefix))


def find_blocks(names: Iterable[str], family: Family, layers: int | None) -> dict[int, list[Block]]:
    """By layer: its MoE blocks, of which there should be one, or else its dense ones.

    Draft layers follow the model's `layers`, or if that is None, the last layer in the files.
    """
    # Any one of these counts, so that a block that lacks the others is reported as damaged.
    parts = (*_MOE_PARTS, family.router, family.stacks.gate_up, family.stacks.down)
    modules = "|".join(re.escape(name) for name in (*BLOCK_NAMES, family.block) if name)
    in_module = re.compile(rf"((|.*?\.)(\d{{1,9}})\.(?:\w+\.)??(?:{modules}))\.(.+)", re.DOTALL)
    in_layer = re.compile(r"((|.*?\.)(\d{1,9}))\.(.+)", re.DOTALL)
    tensors, last = defaultdict(list), -1
    for name in names:
        if not (found := in_layer.fullmatch(name)):
            continue
        if layers is None and not (_DRAFT.search(found[2]) or _TOWER.search(found[2])):
            last = max(last, int(found[3]))
        match = in_module.fullmatch(name)
        if found[4].startswith(("experts.", "router.", *filter(None, [family.input_norm]))):
            match = found  # the parts lie in the layer itself, as Gemma's do
        if match:
            tensors[match[1], match[2], int(match[3])].append(match[4])

    ranked = defaultdict(list)
    for (name, prefix, number), held in tensors.items():
        block = Block(name, held, prefix, any(tensor.startswith(parts) for tensor in held))
        first = (last + 1 if layers is None else layers) if block.is_draft else 0
        ranked[first + number].append(block)
    has_own = any(b.is_moe and not _TOWER.search(b.prefix) for bs in ranked.values() for b in bs)
    blocks = {}
    for layer, rivals in ranked.items():
        own = [block for block in rivals if not (has_own and _TOWER.search(block.prefix))]
        if own:
            blocks[layer] = [block for block in own if block.is_moe] or own
    return blocks
