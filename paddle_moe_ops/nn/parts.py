"""What layers are made of. A part knows its entries in the state dict, packs them, and runs them.

A part holds sizes and options alone. Its weights are what `pack` returns, and the layer keeps them.
Parts are named tuples, as Paddle's bytecode tracer does not find the methods of a dataclass.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE, is_usable_scale
from paddle_moe_ops.checkpoint.families import PROJECTIONS, Role
from paddle_moe_ops.checkpoint.matrices import Matrices
from paddle_moe_ops.checkpoint.shards import BFLOAT16_BITS, as_float32
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional.elementwise import round_activations
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe

State = dict[str, NDArray[Any]]
Modules = dict[str, State]  # by the prefix of their keys, which ends in a dot or is empty
Read = Callable[[str], State]  # a module's entries. It may have to read them from a disk
Upload = Callable[[NDArray[Any]], Tensor]
Change = Callable[[Tensor], Tensor]


class Part(Protocol):
    def blank(self) -> Modules:
        """Weights of zero. An entry that is bfloat16 here may have any float type."""

    def pack(self, read: Read, upload: Upload) -> Any: ...

    def unpack(self, weights: Any) -> Modules: ...

    def map(self, weights: Any, change: Change) -> Any: ...


def require_widths(**widths: int) -> None:
    for name, size in widths.items():
        if as_int(name, size) <= 0 or size % BLOCK_SIZE:
            raise ValueError(f"{name} must be a positive multiple of 16, but is {size}")


def _blank(quantized: bool, *shape: int) -> State:
    if not quantized:
        return {"weight": np.zeros(shape, BFLOAT16_BITS)}
    codes, scales = (np.zeros((*shape[:-1], shape[-1] // per), np.uint8) for per in (2, BLOCK_SIZE))
    return nvfp4_entries(Matrices(codes, scales, np.ones(shape[:-2], np.float32)))


def _uploaded(state: State, upload: Upload) -> dict[str, Tensor]:
    return {key: upload(array) for key, array in state.items()}


def _downloaded(**tensors: Tensor | None) -> State:
    return {key: tensor.numpy() for key, tensor in tensors.items() if tensor is not None}


def nvfp4_entries(matrices: Matrices) -> State:
    """By ModelOpt's names."""
    return {
        "weight": matrices.codes,
        "weight_scale": matrices.scales,
        "weight_scale_2": matrices.global_scale,
    }


def _nvfp4(tensors: dict[str, Tensor]) -> F.NVFP4Tensor:
    return F.NVFP4Tensor(tensors["weight"], tensors["weight_scale"], tensors["weight_scale_2"])


def _entries(weight: F.NVFP4Tensor | Tensor) -> State:
    if not isinstance(weight, F.NVFP4Tensor):
        return _downloaded(weight=weight)
    tensors = weight.codes, weight.scales, weight.global_scale
    return nvfp4_entries(Matrices(*(tensor.numpy() for tensor in tensors)))


class Router(NamedTuple):
    """A matrix that gives float32 logits, with the float32 vectors named in `vectors`."""

    prefix: str
    outputs: int
    hidden: int
    vectors: tuple[str, ...] = ()

    def blank(self) -> Modules:
        vectors = {name: np.zeros(self.outputs, np.float32) for name in self.vectors}
        return {self.prefix: _blank(False, self.outputs, self.hidden) | vectors}

    def pack(self, read: Read, upload: Upload) -> dict[str, Tensor]:
        return _uploaded(read(self.prefix), upload)

    def unpack(self, weights: dict[str, Tensor]) -> Modules:
        return {self.prefix: {key: weights[key].numpy() for key in ("weight", *self.vectors)}}

    def map(self, weights: dict[str, Tensor], change: Change) -> dict[str, Tensor]:
        return {key: change(tensor) for key, tensor in weights.items()}

    def run(self, weights: dict[str, Tensor], x: Tensor) -> Tensor:
        return F.router_logits(x, weights["weight"], weights.get("bias"))


class ZeroRouter(Router):
    """Has no state. `fused_moe` needs ids, which a forward pass can get only from `moe_route`."""

    def blank(self) -> Modules:
        return {}

    def pack(self, read: Read, upload: Upload) -> dict[str, Tensor]:
        return _uploaded(_blank(False, self.outputs, self.hidden), upload)

    def unpack(self, weights: dict[str, Tensor]) -> Modules:
        return {}


class LinearWeights(NamedTuple):
    matrix: F.PackedWeight | Tensor  # under W4A4, its global scale includes the input scale
    bias: Tensor | None = None
    input_scale: Tensor | None = None
    global_scale: Tensor | None = None  # as it was given


class Linear(NamedTuple):
    """One matrix. Only a quantized one can have a bias, or round its input."""

    prefix: str
    inputs: int
    outputs: int
    quantized: bool = True
    w4a4: bool = False
    bias: bool = False

    def blank(self) -> Modules:
        state = _blank(self.quantized, self.outputs, self.inputs)
        if self.bias:
            state["bias"] = np.zeros(self.outputs, BFLOAT16_BITS)
        if self.w4a4:
            state["input_scale"] = np.ones((), np.float32)
        return {self.prefix: state}

    def pack(self, read: Read, upload: Upload) -> LinearWeights:
        state = read(self.prefix)
        tensors = _uploaded(state, upload)
        if not self.quantized:
            return LinearWeights(tensors["weight"])
        global_scale = tensors["weight_scale_2"]
        if self.w4a4:
            if not is_usable_scale(scale := state["input_scale"]):
                raise ValueError(
                    f"{self.prefix}input_scale must be a positive, normal number, but is {scale}"
                )
            tensors["weight_scale_2"] = upload(np.asarray(scale * state["weight_scale_2"]))
        matrix = F.pack_weight(_nvfp4(tensors))
        return LinearWeights(matrix, tensors.get("bias"), tensors.get("input_scale"), global_scale)

    def unpack(self, weights: LinearWeights) -> Modules:
        matrix, bias, input_scale, global_scale = weights
        others = _downloaded(weight_scale_2=global_scale, bias=bias, input_scale=input_scale)
        return {self.prefix: _entries(matrix.unpack() if self.quantized else matrix) | others}

    def map(self, weights: LinearWeights, change: Change) -> LinearWeights:
        matrix, *others = weights
        matrix = matrix._map(change) if self.quantized else change(matrix)
        return LinearWeights(matrix, *(t if t is None else change(t) for t in others))

    def run(self, weights: LinearWeights, x: Tensor) -> Tensor:
        if not self.quantized:
            return float_linear(x, weights.matrix)
        if self.w4a4:
            x = round_activations(x, weights.input_scale)
        return F.nvfp4_linear(x, weights.matrix, weights.bias)


class Experts(NamedTuple):
    """`size` MLPs, each projection as one stack. The last `num_shared` need to be quantized."""

    prefix: str
    size: int
    hidden: int
    width: int
    quantized: bool = True
    w4a4: bool = False
    activation: str = "silu"
    limit: float | None = None
    gated: bool = True
    biases: bool = False
    num_shared: int = 0

    @property
    def modules(self) -> dict[Role, str]:
        roles = (role for role in PROJECTIONS if self.gated or role != "gate")
        return {role: f"{self.prefix}{PROJECTIONS[role]}." for role in roles}

    def blank(self) -> Modules:
        modules = {}
        for role, module in self.modules.items():
            n, k = (self.hidden, self.width) if role == "down" else (self.width, self.hidden)
            modules[module] = state = _blank(self.quantized, self.size, n, k)
            if self.biases:
                state["bias"] = np.zeros((self.size, n), np.float32)
            if self.w4a4 and role != "gate":
                state["input_scale"] = np.ones(self.size, np.float32)
        return modules

    def pack(self, read: Read, upload: Upload) -> F.PackedExperts | FloatExperts:
        # One at a time, so that the host holds a single stack.
        tensors = {role: _uploaded(read(module), upload) for role, module in self.modules.items()}
        gate, up, down = (tensors.get(role, {}) for role in PROJECTIONS)
        if self.quantized:
            return F.pack_experts(
                _nvfp4(gate) if gate else None,
                _nvfp4(up),
                _nvfp4(down),
                activation=self.activation,
                limit=self.limit,
                num_shared=self.num_shared,
                gate_bias=gate.get("bias"),
                up_bias=up.get("bias"),
                down_bias=down.get("bias"),
                up_input_scale=up.get("input_scale"),
                down_input_scale=down.get("input_scale"),
            )
        if len({module["weight"].dtype for module in tensors.values()}) > 1:
            for module in tensors.values():
                module["weight"] = upload(as_float32(module["weight"].numpy()))
        weights, biases = (
            tuple(m.get(key) for m in (gate, up, down)) for key in ("weight", "bias")
        )
        return FloatExperts(weights, biases, self.activation, self.limit)

    def unpack(self, weights: F.PackedExperts | FloatExperts) -> Modules:
        columns: tuple[tuple[Any, ...], ...]
        if isinstance(weights, FloatExperts):
            columns = weights.weights, weights.biases, (None, None, None)
        else:
            columns = weights.unpack(), weights._biases, (None, *weights._input_scales)
        return {
            self.modules[role]: _entries(matrices) | _downloaded(bias=bias, input_scale=scale)
            for role, matrices, bias, scale in zip(PROJECTIONS, *columns, strict=True)
            if matrices is not None
        }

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
        precision = "w4a4" if self.w4a4 else "w4a16"
        return F.fused_moe(x, weights, topk_ids, topk_weights, precision=precision, **options)


def for_any_state(weights: Any) -> Any:
    """A part's weights without the shortcuts that their values allow.

    Those are attributes of an operator, which a traced program keeps through later loads.
    """
    return replace(weights, _same_input=False) if isinstance(weights, F.PackedExperts) else weights
