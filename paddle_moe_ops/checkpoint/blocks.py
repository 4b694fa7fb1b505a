"""Finding each layer's feed-forward block among a checkpoint's tensors, under any prefix."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paddle_moe_ops.checkpoint.config import LATENT_MODULES
from paddle_moe_ops.checkpoint.families import Family

BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn", "moe")
SHARED_NAMES = ("shared_experts", "shared_expert", "shared_mlp")
_MOE_PARTS = ("experts.", "gate.weight", "router.", "input_linear.", "text_moe.", "vision_moe.")
_OTHER_PARTS = (
    "output_linear",
    "shared_expert_gate",
    "e_score_correction_bias",
    "moe_statics",
    *LATENT_MODULES,
)
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|draft)")
_TOWER = re.compile(r"vision|visual|audio|sound")  # an encoder beside the language model


class Block(NamedTuple):
    """The feed-forward block of a layer."""

    name: str
    tensors: list[str]  # their names within it, which `full_name` completes
    prefix: str  # what precedes the layer's number, such as "model.layers."
    is_moe: bool
    beside: frozenset[str] = frozenset()  # its parts that lie next to its module, such as "router"

    def full_name(self, tensor: str) -> str:
        """As the files have it, or would."""
        owner = self.name.rpartition(".")[0] if _part(tensor) in self.beside else self.name
        return f"{owner}.{tensor}"

    @property
    def is_draft(self) -> bool:
        """Whether it is in a list of draft layers, which count from 0 again."""
        return bool(_DRAFT.search(self.prefix))


def find_blocks(names: Iterable[str], family: Family, layers: int | None) -> dict[int, list[Block]]:
    """By layer: its MoE blocks, of which there should be one, or else its dense ones.

    Draft layers follow the model's `layers`, or if that is None, the last layer in the files.
    """
    names = list(names)
    found = list(_blocks(names, family))
    if layers is None:
        layers = _count_layers(names, {block.prefix for _, block in found})
    ranked = defaultdict(list)
    for number, block in found:
        ranked[number + layers * block.is_draft].append(block)
    has_own = any(b.is_moe and not _TOWER.search(b.prefix) for bs in ranked.values() for b in bs)
    blocks = {}
    for layer, rivals in ranked.items():
        own = [block for block in rivals if not (has_own and _TOWER.search(block.prefix))]
        if own:
            blocks[layer] = [block for block in own if block.is_moe] or own
    return blocks


def _blocks(names: Iterable[str], family: Family) -> Iterator[tuple[int, Block]]:
    """Each with the number in its name."""
    # Any one of these counts, so that a block that lacks the others is reported as damaged.
    shared = (f"{name}." for name in SHARED_NAMES)
    signs = (*_MOE_PARTS, *shared, family.router, family.stacks.gate_up, family.stacks.down)
    for (owner, prefix, number), modules in _by_owner(names, family).items():
        loose = modules.pop("", [])
        blocks = [
            Block(f"{owner}.{module}", held, prefix, any(name.startswith(signs) for name in held))
            for module, held in modules.items()
        ]
        moes = [block for block in blocks if block.is_moe]
        beside = frozenset(map(_part, loose))
        if len(moes) == 1 and beside.isdisjoint(map(_part, moes[0].tensors)):
            blocks = [moes[0]._replace(tensors=moes[0].tensors + loose, beside=beside)]
        elif loose:
            # A `gate` alone is no sign here: modules of any kind have one.
            is_flat = owner == prefix + number and not beside.isdisjoint(("experts", "router"))
            blocks.append(Block(owner, loose, prefix, is_flat or bool(moes)))
        yield from ((int(number), block) for block in blocks)


def _by_owner(
    names: Iterable[str], family: Family
) -> dict[tuple[str, str, str], dict[str, list[str]]]:
    """By a layer's name, prefix and number: the tensors of each module that may be its block.

    Under "" are the parts of a block that lie in the layer itself, as Gemma's do.
    """
    own = [family.router, family.router_bias, family.correction_bias, family.hash_table]
    own += [family.input_norm, family.router_scale, family.expert_scales]
    own += [family.stacks.gate_up, family.stacks.down]
    own += [family.shared.module, family.shared.gate] if family.shared else []
    parts = _any_of(map(_part, filter(None, (*_MOE_PARTS, *_OTHER_PARTS, *SHARED_NAMES, *own))))
    modules = _any_of(filter(None, (*BLOCK_NAMES, family.block)))
    # A prefix may have numbers too. The layer's is the first that a part or a module follows.
    pattern = re.compile(
        rf"(?P<owner>(?P<prefix>|.*?\.)(?P<number>\d{{1,9}})(?:\.\w+)??)\."
        rf"(?:(?=(?:{parts})(?:\.|$))|(?P<module>{modules})\.)(?P<tensor>.+)",
        re.DOTALL,
    )
    owners: dict[tuple[str, str, str], dict[str, list[str]]] = defaultdict(dict)
    for match in filter(None, map(pattern.fullmatch, names)):
        held = owners[match["owner"], match["prefix"], match["number"]]
        held.setdefault(match["module"] or "", []).append(match["tensor"])
    return owners


def _count_layers(names: Iterable[str], prefixes: Iterable[str]) -> int:
    """The language model's, as far as the files show. `prefixes` are those of the blocks."""

    def is_own(prefix: str) -> bool:
        return not (_DRAFT.search(prefix) or _TOWER.search(prefix))

    own = list(filter(is_own, prefixes))
    prefix = _any_of(own) if own else r"|.*?\."
    matches = map(re.compile(rf"({prefix})(\d{{1,9}})\.", re.DOTALL).match, names)
    return 1 + max((int(match[2]) for match in matches if match and is_own(match[1])), default=-1)


def _part(tensor: str) -> str:
    return tensor.partition(".")[0]


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, dict.fromkeys(names)))
