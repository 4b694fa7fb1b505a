"""Where a block's matrices lie, found from the names and shapes of its tensors.

A family says what a block computes, and adds its own names to those that all families may have.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.blocks import SHARED_NAMES, Block
from paddle_moe_ops.checkpoint.config import LATENT_MODULES, Architecture
from paddle_moe_ops.checkpoint.errors import CheckpointError, two_readings
from paddle_moe_ops.checkpoint.families import PROJECTIONS, Family, Role
from paddle_moe_ops.checkpoint.names import Location, Names
from paddle_moe_ops.checkpoint.shards import Shards

Scheme = dict[Role, str]  # the module of each projection. Gate and up have one if they are fused
Spell = Callable[[str], Iterable[str]]  # a module's tensors, in every spelling

_ANY = "#"  # stands for an expert's number
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_BIAS = "e_score_correction_bias"
_ROUTERS = tuple(
    f"{module}.weight"
    for module in ("gate", "router", "router.layer", "router.proj", "router.gate")
)
_ROUTER_BIASES = ("router.bias", "gate.bias")
_CORRECTION_BIASES = tuple(
    module + _BIAS for module in ("gate.", "router.", "", "moe_statics.", "gate.moe_statics.")
)


def _fused(gate_up: str, down: str) -> Scheme:
    return {"gate": gate_up, "up": gate_up, "down": down}


_NAMINGS: list[Scheme] = [
    PROJECTIONS,
    {"gate": "w1", "up": "w3", "down": "w2"},
    _fused("gate_up_proj", "down_proj"),
    _fused("up_gate_proj", "down_proj"),  # Paddle's name. Gate still comes first
    _fused("w13", "w2"),
]


def _weights(module: str) -> tuple[str, ...]:
    return f"{module}.weight", module, f"{module}_weight"


def _biases(module: str) -> tuple[str, ...]:
    return f"{module}.bias", f"{module}_bias"


@cache
def _matrix_tensors(module: str) -> tuple[str, ...]:
    return *_weights(module), f"{module}_blocks", f"{module}_scales", *Names(module).all()


def _schemes(family: Family, patterns: Sequence[str]) -> list[Scheme]:
    """Each naming of the projections in each of `patterns`, in which "{}" stands for one."""
    own = family.projections
    roles = {name: role for role, name in own.items()}
    namings = [
        naming
        for naming in _NAMINGS
        if ("gate" in own or naming["gate"] != naming["up"])
        and all(roles.get(naming[role], role) == role for role in own)
    ]
    return [
        {role: pattern.replace("{}", naming[role]) for role in own}
        for pattern in patterns
        for naming in (own, *namings)
    ]


class _Module(NamedTuple):
    name: str
    is_fused: bool


class Layout:
    """Refuses a block that can be read in two ways. A missing tensor is left for reading to report.

    Args:
        first_image: lay out the router and the experts of image tokens, whose sizes `architecture`
            has. Where they continue the list of the text experts, this is the first one's number.
    """

    def __init__(
        self,
        shards: Shards,
        block: Block,
        architecture: Architecture,
        *,
        first_image: int = 0,
    ) -> None:
        self._shards, self._block, self._first = shards, block, first_image
        self._images = images = first_image > 0
        _, self._family, self._config, shared_width = architecture
        family, c = self._family, self._config
        # For each tensor, and for it with any expert's number: a name as the files have it.
        self._held = {_NUMBER.sub(_ANY, name): name for name in reversed(block.tensors)}
        self._held |= {name: name for name in block.tensors}
        self._scope = ("vision_moe." if images else "text_moe.") if family.image_experts else ""

        schemes = self._expert_schemes()
        experts = self._modules("the routed experts'", schemes, _matrix_tensors)
        sizes = c.intermediate_size, c.latent_size or c.hidden_size
        self._experts = {role: self._locate(role, m, *sizes) for role, m in experts.items()}
        self._biases: dict[Role, Location] = {}
        if family.expert_biases:
            schemes.insert(0, {role: module.name for role, module in experts.items()})
            for role, module in self._modules("the biases of", schemes, _biases).items():
                self._biases[role] = self._locate(role, module, *sizes, bias=True)
        self.shared: dict[Role, Location] = {}
        if shared_width:
            assert family.shared
            schemes = _schemes(
                family, [f"{name}.{{}}" for name in (family.shared.module, *SHARED_NAMES)]
            )
            for role, module in self._modules("the shared", schemes, _matrix_tensors).items():
                self.shared[role] = self._locate(role, module, shared_width, c.hidden_size, False)
        self.latent: dict[str, Location] = {}
        if c.latent_size:
            shapes = (c.latent_size, c.hidden_size), (c.hidden_size, c.latent_size)
            for name, shape in zip(LATENT_MODULES, shapes, strict=True):
                self.latent[name] = Location(self._full(f"{name}.weight"), shape)
        self.router = self._router(self._orient())

    def expert(self, number: int, role: Role) -> Location:
        return self._of_expert(self._experts[role], number)

    def bias(self, number: int, role: Role) -> Location:
        """Its `shape` ends in a K of 1."""
        return self._of_expert(self._biases[role], number)

    def unstacked_name(self, number: int, role: Role) -> str:
        """The name of an expert's matrix once it has a tensor of its own."""
        location = self.expert(number, role)
        if location.expert is None and location.parts == 1:
            return location.weight
        scope = self._scope if self.is_scoped(location.weight) else ""
        module = f"{scope}experts.{number if scope else self._first + number}"
        return self._full(f"{module}.{self._family.projections[role]}.weight")

    def router_bias(self) -> str | None:
        own = self._family.router_bias
        return own and self._full(self._one_of("the router's bias", [own, *_ROUTER_BIASES]))

    def correction_bias(self, own: str) -> str:
        names = [own, *_CORRECTION_BIASES]
        scoped = [self._scope + name for name in names] if self._scope else []
        return self._full(self._one_of("the correction bias", names + scoped))

    def is_scoped(self, name: str) -> bool:
        """Whether a tensor lies in a module that only text tokens or only image tokens visit."""
        return bool(self._scope) and name.startswith(self._full(self._scope))

    def _full(self, name: str) -> str:
        return self._block.full_name(name)

    def _of_expert(self, location: Location, number: int) -> Location:
        if location.expert is not None:
            return location._replace(expert=number)
        number += 0 if self.is_scoped(location.weight) else self._first
        before, _, after = location.weight.rpartition(_ANY)
        return location._replace(weight=f"{before}{number}{after}")

    def _expert_schemes(self) -> list[Scheme]:
        family = self._family
        one_by_one, stacked = [f"experts.{_ANY}.{{}}", f"experts.{{}}.{_ANY}"], ["experts.{}"]
        # Outside their own module, image experts can only continue the list of the text experts.
        patterns = one_by_one + ([] if self._images else stacked)
        if self._scope:
            patterns += [self._scope + pattern for pattern in one_by_one + stacked]
        schemes = _schemes(family, patterns)
        if not self._images:
            for names in (family.stacks[:2], ("input_linear", "output_linear")):
                scheme = _fused(*(name.removesuffix(".weight") for name in names))
                schemes.append({role: scheme[role] for role in family.projections})
        return schemes

    def _found(self, what: str, options: Iterable[str], spell: Spell) -> str | None:
        """The one of `options` that has a tensor in the files."""
        found: dict[str, str] = {}
        for option in dict.fromkeys(options):
            if name := next((self._held[n] for n in spell(option) if n in self._held), None):
                found[option] = name
        if len(found) > 1:
            first, second, *_ = map(self._full, found.values())
            raise two_readings(what, first, second)
        return next(iter(found), None)

    def _one_of(self, what: str, names: Sequence[str]) -> str:
        """The first, if the files have none."""
        return self._found(what, names, lambda name: [name]) or names[0]

    def _modules(self, what: str, schemes: list[Scheme], spell: Spell) -> dict[Role, _Module]:
        """A projection that the files lack gets the name that goes with those of the others."""
        found = {
            role: self._found(f"{what} {role} projection", (s[role] for s in schemes), spell)
            for role in self._family.projections
        }
        usual = max(schemes, key=lambda scheme: sum(scheme[r] == found[r] for r in found))
        modules = {}
        for role, name in found.items():
            scheme = next((scheme for scheme in schemes if scheme[role] == name), usual)
            modules[role] = _Module(
                scheme[role], role != "down" and scheme.get("gate") == scheme["up"]
            )
        return modules

    def _locate(
        self,
        role: Role,
        module: _Module,
        width: int,
        hidden: int,
        routed: bool = True,
        *,
        bias: bool = False,
    ) -> Location:
        is_stack = routed and _ANY not in module.name
        spellings = (_biases if bias else _weights)(module.name)
        name = self._found(f"the {role} projection", spellings, lambda name: [name])
        if name is None:
            # A stack is as a rule a parameter of its own, and a matrix the weight of a module.
            has_weight = any(n in self._held for n in Names(spellings[0]).all())
            is_bare = is_stack and (bias or not has_weight)
            name = spellings[is_bare or f"{module.name}_blocks" in self._held]
        parts = 1 + module.is_fused
        n, k = (hidden, width) if role == "down" else (parts * width, hidden)
        return Location(
            self._full(name),
            (*[self._config.num_experts] * is_stack, n, 1 if bias else k),
            expert=0 if is_stack else None,
            part=int(module.is_fused and role == "up"),
            parts=parts,
            interleaved=routed and self._family.stacks.interleaved,
        )

    def _orient(self) -> set[bool]:
        """Marks the matrices that have K first. Returns the orders shown by those that stand alone.

        Those are PyTorch's `[N, K]`, unless their shapes allow only Paddle's `[K, N]`. Stacks come
        in both orders, so a square one follows the block's others.
        """
        first = {role: self.expert(0, role) for role in self._experts}
        stacks = {role: self._fits(at) for role, at in first.items() if at.expert is not None}
        decided: set[bool] = set()
        for fitting in (map(self._fits, alone) for alone in self._alone()):
            decided = decided or {order for fits in fitting if len(fits) == 1 for order in fits}
        for locations in (self._experts, self.shared):
            for role, location in locations.items():
                locations[role] = location._replace(transposed=decided == {True})
        self.latent = {
            m: at._replace(transposed=decided == {True}) for m, at in self.latent.items()
        }

        orders = {order for fits in stacks.values() if len(fits) == 1 for order in fits}
        own = self._family.stacks
        if not orders and first["up"].weight == self._full(own.gate_up):
            orders = {own.transposed}
        for role, fits in stacks.items():
            if len(fits) == 2 and len(orders) != 1:
                raise _either_order(first[role], "[experts, out, in]", "[experts, in, out]")
            transposed = fits == {True} or (len(fits) != 1 and orders == {True})
            self._experts[role] = self._experts[role]._replace(transposed=transposed)
        return decided

    def _alone(self) -> list[list[Location]]:
        """The matrices in no stack: the first routed expert's, the shared and the latent ones."""
        first = (self.expert(0, role) for role in self._experts)
        routed = [at for at in first if at.expert is None]
        return [routed, list(self.shared.values()), list(self.latent.values())]

    def _fits(self, location: Location) -> set[bool]:
        """The values of `transposed` that its tensors' shapes allow."""
        names, (*_, n, k) = Names(location.weight, self._shards), location.shape
        if names.codes not in self._shards:
            return set()

        def orders(name: str, per_element: int) -> set[bool]:
            shapes = {False: (n, k // per_element), True: (k // per_element, n)}
            return {
                order for order in shapes if self._shards.entry(name).shape[-2:] == shapes[order]
            }

        if self._shards.dtype(names.codes) not in ("U8", "I8"):
            return orders(names.codes, 1)
        fits = orders(names.codes, 2)
        if len(fits) == 2:  # then the block scales are not square. MXFP4's always have K last
            has_scales = names.block_scales in self._shards
            return (orders(names.block_scales, BLOCK_SIZE) if has_scales else set()) or {False}
        return fits

    def _router(self, linear_orders: set[bool]) -> Location:
        names = ["gate.weight_1"] if self._images else [self._family.router, *_ROUTERS]
        names += [self._scope + name for name in _ROUTERS] if self._scope else []
        name = self._found("the router", names, lambda name: Names(name).all()) or names[0]
        location = Location(self._full(name), (self._config.num_experts, self._config.hidden_size))
        fits = self._fits(location)
        if len(fits) == 2 and linear_orders == {True}:
            raise _either_order(location, "[experts, hidden]", "[hidden, experts]")
        # Under its published names, ERNIE-4.5-VL has Paddle's order.
        is_paddles = bool(self._scope) and not self.is_scoped(location.weight)
        if fits == {True} and not (linear_orders or is_paddles):
            # Paddle's order may be the router's alone, or that of the square matrices too.
            for at in chain.from_iterable(self._alone()):
                if len(self._fits(at)) == 2:
                    raise _either_order(at, "[out, in]", "[in, out], the router's order")
        return location._replace(transposed=fits == {True} or (len(fits) == 2 and is_paddles))


def count_routed(shards: Shards, block: Block, family: Family) -> int | None:
    """The rows of the block's router, if it has one."""
    routers = (Names(block.full_name(name), shards).codes for name in (family.router, *_ROUTERS))
    shapes = (shards.entry(name).shape for name in routers if name in shards)
    return next((shape[0] for shape in shapes if len(shape) == 2), None)


def _either_order(location: Location, first: str, second: str) -> CheckpointError:
    return CheckpointError(
        f"{location.weight} has shape {list(location.shape)}, which fits both {first} and "
        f"{second}, and no other tensor tells which it is"
    )
