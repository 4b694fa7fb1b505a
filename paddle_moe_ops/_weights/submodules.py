"""What layers are made of: routers, linear projections and stacks of experts.

A submodule holds only sizes and options. It lists its entries, packs them, says where each lies in
the packed weights, and runs those. The store holds the weights.

Submodules are named tuples, as Paddle's bytecode tracer does not find the methods of a dataclass.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._weights.entries import (
    BIAS,
    GLOBAL_SCALE,
    INPUT_SCALE,
    SCALES,
    WEIGHT,
    Entry,
    matrix_entries,
)
from paddle_moe_ops.checkpoint.families import PROJECTIONS, Role
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional._inplace import Write, upload
from paddle_moe_ops.functional.elementwise import round_activations
from paddle_moe_ops.functional.route import TopK, run_router
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe

EXPERT_SCALES = "per_expert_scale"  # a vector of a router
HASH_TABLE = "tid2eid"

Tensors = dict[str, Tensor]  # by key
Read = Callable[[str], NDArray[Any]]  # an entry's value, by key
Change = Callable[[Tensor], Tensor]


class PackedMatrix(NamedTuple):
    """Where the codes and block scales of the module `prefix` lie."""

    prefix: str
    pack: F.PackedWeight
    position: int  # among the matrices that the pack interleaves


# An entry lies in a tensor of its own, as it was loaded, or else in a pack.
Locations = dict[str, Tensor | PackedMatrix]


class Submodule(Protocol):
    def entries(self) -> dict[str, Entry]:
        """In the order of the state dict. Those that take any float type are packed in one."""

    def pack(self, tensors: Tensors, place: Any) -> Any:
        """The weights that `run` takes, from a tensor for each entry."""

    def locate(self, weights: Any) -> Locations:
        """Where each entry lies in `weights`."""

    def derive(self, weights: Any, read: Read) -> list[Write]:
        """Recompute the tensors of `weights` that are not entries, but follow from them."""

    def map(self, weights: Any, change: Change) -> Any:
        """`weights`, with `change` applied to each tensor."""


def require_widths(**widths: int) -> None:
    for name, size in widths.items():
        if as_int(name, size) <= 0 or size % BLOCK_SIZE:
            raise ValueError(f"{name} must be a positive multiple of 16, but is {size}")


def _nvfp4(tensors: Tensors, prefix: str) -> F.NVFP4Tensor:
    return F.NVFP4Tensor(*(tensors[prefix + name] for name in (WEIGHT, SCALES, GLOBAL_SCALE)))


def _locate_nvfp4(prefix: str, pack: F.PackedWeight, position: int = 0) -> Locations:
    matrix, global_scale = PackedMatrix(prefix, pack, position), pack._global_scales[position]
    return {prefix + WEIGHT: matrix, prefix + SCALES: matrix, prefix + GLOBAL_SCALE: global_scale}


def _locate_tensors(prefix: str, tensors: dict[str, Tensor | None]) -> Locations:
    return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}


class Router(NamedTuple):
    """A matrix that gives float32 logits, with the float32 vectors named in `vectors`."""

    prefix: str
    outputs: int
    hidden: int
    vectors: tuple[str, ...] = ()
    table_shape: tuple[int, int] | None = None  # of a hash layer's

    def entries(self) -> dict[str, Entry]:
        vectors = {self.prefix + name: Entry((self.outputs,), np.float32) for name in self.vectors}
        entries = matrix_entries(self.prefix, (self.outputs, self.hidden), False) | vectors
        if self.table_shape:
            table = Entry(self.table_shape, np.int32, experts=self.outputs)
            entries[self.prefix + HASH_TABLE] = table
        return entries

    def pack(self, tensors: Tensors, place: Any) -> Tensors:
        return {key.removeprefix(self.prefix): tensor for key, tensor in tensors.items()}

    def locate(self, weights: Tensors) -> Locations:
        return _locate_tensors(self.prefix, weights)

    def derive(self, weights: Tensors, read: Read) -> list[Write]:
        return []

    def map(self, weights: Tensors, change: Change) -> Tensors:
        return {name: change(tensor) for name, tensor in weights.items()}

    def run(
        self, weights: Tensors, x: Tensor, top: TopK, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        return run_router(x, *self.operands(weights), top, batch_invariant=batch_invariant)

    def run_hashed(
        self, weights: Tensors, x: Tensor, token_ids: Tensor, top: TopK, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        matrix, bias, _ = self.operands(weights)
        return F.moe_hash_route(
            F.router_logits(x, matrix, bias, batch_invariant=batch_invariant),
            token_ids,
            weights[HASH_TABLE],
            scoring=top.scoring,
            renormalize=top.renormalize,
            routed_scaling_factor=top.routed_scaling_factor,
        )

    def operands(self, weights: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The matrix, its bias and the correction bias."""
        return weights[WEIGHT], weights.get(BIAS), weights.get("e_score_correction_bias")


class ZeroRouter(Router):
    """A router of zeros, with no entries, for a shared MLP that has no gate.

    `fused_moe` needs ids even for one expert. A forward pass runs only our operators, and of those
    only `moe_route` makes ids, from logits.
    """

    def entries(self) -> dict[str, Entry]:
        return {}

    def pack(self, tensors: Tensors, place: Any) -> Tensors:
        return {WEIGHT: upload(Entry((self.outputs, self.hidden), None).blank(), place)}

    def locate(self, weights: Tensors) -> Locations:
        return {}


class Gain(Router):
    """The float32 vector of a norm."""

    def entries(self) -> dict[str, Entry]:
        return {self.prefix + WEIGHT: Entry((self.hidden,), np.float32, default=1)}


class LinearWeights(NamedTuple):
    matrix: F.PackedWeight | Tensor
    bias: Tensor | None = None
    # W4A4 alone has these two. The global scale in `matrix` is then their product.
    input_scale: Tensor | None = None
    global_scale: Tensor | None = None


class Linear(NamedTuple):
    """One matrix. Only a quantized one can have a bias, or round its input."""

    prefix: str
    inputs: int
    outputs: int
    quantized: bool = True
    precision: str = "w4a16"
    bias: bool = False
    row_scales: bool = False  # a global scale for each row, as a merger of several matrices needs

    def entries(self) -> dict[str, Entry]:
        shape = self.outputs, self.inputs
        entries = matrix_entries(self.prefix, shape, self.quantized, row_scales=self.row_scales)
        if self.bias:
            entries[self.prefix + BIAS] = Entry((self.outputs,), None)
        if self.precision == "w4a4":
            entries[self.prefix + INPUT_SCALE] = Entry((), np.float32, default=1)
        return entries

    def pack(self, tensors: Tensors, place: Any) -> LinearWeights:
        if not self.quantized:
            return LinearWeights(tensors[self.prefix + WEIGHT])
        q, bias = _nvfp4(tensors, self.prefix), tensors.get(self.prefix + BIAS)
        if self.precision != "w4a4":
            return LinearWeights(F.pack_weight(q, precision=self.precision), bias)
        product = upload(self._scale_product(lambda key: tensors[key].numpy()), place)
        matrix = F.pack_weight(F.NVFP4Tensor(q.codes, q.scales, product))
        return LinearWeights(matrix, bias, tensors[self.prefix + INPUT_SCALE], q.global_scale)

    def locate(self, weights: LinearWeights) -> Locations:
        matrix, bias, input_scale, global_scale = weights
        if not self.quantized:
            return {self.prefix + WEIGHT: matrix}
        others = {GLOBAL_SCALE: global_scale, BIAS: bias, INPUT_SCALE: input_scale}
        return _locate_nvfp4(self.prefix, matrix) | _locate_tensors(self.prefix, others)

    def derive(self, weights: LinearWeights, read: Read) -> list[Write]:
        if self.precision != "w4a4":
            return []
        (product,) = weights.matrix._global_scales
        return [Write(product, upload(self._scale_product(read), product.place))]

    def map(self, weights: LinearWeights, change: Change) -> LinearWeights:
        matrix, *others = weights
        matrix = matrix._map(change) if self.quantized else change(matrix)
        return LinearWeights(matrix, *(t if t is None else change(t) for t in others))

    def run(self, weights: LinearWeights, x: Tensor, batch_invariant: bool) -> Tensor:
        if not self.quantized:
            return float_linear(x, weights.matrix, batch_invariant=batch_invariant)
        if self.precision == "w4a4":
            x = round_activations(x, weights.input_scale)
        precision = "w4a16" if self.precision == "w4a4" else self.precision
        return F.nvfp4_linear(
            x, weights.matrix, weights.bias, precision=precision, batch_invariant=batch_invariant
        )

    def _scale_product(self, read: Read) -> NDArray[np.float32]:
        return np.asarray(read(self.prefix + INPUT_SCALE) * read(self.prefix + GLOBAL_SCALE))


class Experts(NamedTuple):
    """`size` MLPs, each projection as one stack. Only a quantized stack can end in shared ones."""

    prefix: str
    size: int
    hidden: int
    width: int
    quantized: bool = True
    precision: str = "w4a16"
    activation: str = "silu"
    limit: float | None = None
    gated: bool = True
    biases: bool = False
    num_shared: int = 0
    row_scales: bool = False  # a global scale for each row, as MXFP4 needs

    @property
    def projections(self) -> dict[Role, str]:
        """The prefix of each one's keys."""
        roles = (role for role in PROJECTIONS if self.gated or role != "gate")
        return {role: f"{self.prefix}{PROJECTIONS[role]}." for role in roles}

    def entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for role, prefix in self.projections.items():
            n, k = (self.hidden, self.width) if role == "down" else (self.width, self.hidden)
            entries |= matrix_entries(
                prefix, (self.size, n, k), self.quantized, role, row_scales=self.row_scales
            )
            if self.biases:
                entries[prefix + BIAS] = Entry((self.size, n), np.float32)
            if self.precision == "w4a4" and role != "gate":
                entries[prefix + INPUT_SCALE] = Entry((self.size,), np.float32, default=1)
        return entries

    def pack(self, tensors: Tensors, place: Any) -> F.PackedExperts | FloatExperts:
        gate, up, down = prefixes = [f"{self.prefix}{name}." for name in PROJECTIONS.values()]
        if not self.quantized:
            weights = tuple(tensors.get(prefix + WEIGHT) for prefix in prefixes)
            biases = tuple(tensors.get(prefix + BIAS) for prefix in prefixes)
            return FloatExperts(weights, biases, self.activation, self.limit)
        experts = F.pack_experts(
            _nvfp4(tensors, gate) if self.gated else None,
            _nvfp4(tensors, up),
            _nvfp4(tensors, down),
            activation=self.activation,
            limit=self.limit,
            num_shared=self.num_shared,
            gate_bias=tensors.get(gate + BIAS),
            up_bias=tensors.get(up + BIAS),
            down_bias=tensors.get(down + BIAS),
            up_input_scale=tensors.get(up + INPUT_SCALE),
            down_input_scale=tensors.get(down + INPUT_SCALE),
            precision=self.precision,
        )
        # Clears a flag that was derived from the scales' values, since a captured graph or a traced
        # program would keep it after a reload.
        return replace(experts, _same_input=False)

    def locate(self, weights: F.PackedExperts | FloatExperts) -> Locations:
        locations: Locations = {}
        for position, (role, prefix) in enumerate(self.projections.items()):
            column = list(PROJECTIONS).index(role)
            if isinstance(weights, FloatExperts):
                tensors = {WEIGHT: weights.weights[column], BIAS: weights.biases[column]}
            else:
                pack = (weights._down, 0) if role == "down" else (weights._gate_up, position)
                locations |= _locate_nvfp4(prefix, *pack)
                input_scales = (None, *weights._input_scales)
                tensors = {BIAS: weights._biases[column], INPUT_SCALE: input_scales[column]}
            locations |= _locate_tensors(prefix, tensors)
        return locations

    def derive(self, weights: F.PackedExperts | FloatExperts, read: Read) -> list[Write]:
        return []

    def map(self, weights: F.PackedExperts | FloatExperts, change: Change) -> Any:
        return weights._map(change)

    def run(
        self,
        weights: F.PackedExperts | FloatExperts,
        x: Tensor,
        topk_ids: Tensor | None,
        topk_weights: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """`options` are those of `fused_moe` or `float_moe`."""
        if isinstance(weights, FloatExperts):
            return float_moe(x, weights, topk_ids, topk_weights, **options)
        return F.fused_moe(x, weights, topk_ids, topk_weights, precision=self.precision, **options)
