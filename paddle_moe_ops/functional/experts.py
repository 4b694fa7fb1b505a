"""A layer's experts, packed: their weights, activation, biases and input scales."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.functional._arguments import (
    as_float,
    as_int,
    as_precision,
    require_like,
    require_type,
)
from paddle_moe_ops.functional._inplace import Write, clone, overwrite, upload
from paddle_moe_ops.functional._update import bias_writes, expert_indices, require_counterpart
from paddle_moe_ops.functional.pack import PackedWeight, _pack
from paddle_moe_ops.functional.quantize import NVFP4Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_swiglu", "swigluoai", "relu2")
_DEFAULT_LIMITS = {"clamped_swiglu": None, "swigluoai": 7.0}  # of those that clamp


@dataclass(frozen=True, eq=False, repr=False)
class PackedExperts:
    """What `pack_experts` returns. It shares no memory with its sources."""

    _gate_up: PackedWeight
    _down: PackedWeight
    activation: str
    num_shared: int
    limit: float | None
    _biases: tuple[Tensor | None, ...]  # gate, up, down
    _input_scales: tuple[Tensor | None, ...]  # up, down
    # Whether all experts have one `up_input_scale`, so that W4A4 can round each token just once.
    # It is an attribute of the operator, which a captured graph or a traced program keeps.
    _same_input: bool

    @property
    def num_experts(self) -> int:
        """How many experts can be routed to: the shared ones are not counted."""
        return self._down.shape[0] - self.num_shared

    @property
    def hidden_size(self) -> int:
        return self._down._rows

    @property
    def intermediate_size(self) -> int:
        return self._down._k

    @property
    def gated(self) -> bool:
        return len(self._gate_up._global_scales) == 2

    @property
    def nbytes(self) -> int:
        """The memory that they take."""
        extras = (t for t in (*self._biases, *self._input_scales) if t is not None)
        return (
            self._gate_up.nbytes + self._down.nbytes + sum(4 * math.prod(t.shape) for t in extras)
        )

    def unpack(self) -> tuple[NVFP4Tensor | None, NVFP4Tensor, NVFP4Tensor]:
        """Gate, up and down, as `PackedWeight.unpack` gives them."""
        gate = self._gate_up._unpack(0) if self.gated else None
        return gate, self._gate_up._unpack(int(self.gated)), self._down.unpack()

    def update_(
        self,
        indices: Iterable[int],
        gate: NVFP4Tensor | None,
        up: NVFP4Tensor,
        down: NVFP4Tensor,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        up_input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
    ) -> None:
        """Replace n experts in place, so that captured graphs and traced programs see the new ones.

        Waits for the device to check the weights, and then writes them on the current stream. An
        update that is refused changes nothing.

        Args:
            indices: n different places in this pack. Shared experts follow the routed ones.
            gate: `[n, I, H]`, or None for experts without one.
            up: `[n, I, H]`.
            down: `[n, H, I]`.

        The keywords are those of `pack_experts`, for these n experts. Where one is left out, the
        places keep the biases or input scales that they had.
        """
        indices = expert_indices(indices, self._down.shape[0])
        require_counterpart("gate", self._gate_up if self.gated else None, gate)
        gate_up = {"up": up} if gate is None else {"gate": gate, "up": up}
        writes = bias_writes(self._biases, (gate_bias, up_bias, down_bias), indices)
        writes += self._input_scale_writes((up_input_scale, down_input_scale), indices)
        writes += self._gate_up._expert_writes(indices, gate_up)
        writes += self._down._expert_writes(indices, {"down": down})
        overwrite(writes)

    def _input_scale_writes(
        self, given: tuple[Tensor | None, Tensor | None], indices: list[int]
    ) -> list[Write]:
        writes = []
        for role, held, scale in zip(("up", "down"), self._input_scales, given, strict=True):
            require_counterpart(name := f"{role}_input_scale", held, scale, optional=True)
            if held is None or scale is None:
                continue
            values = held.numpy().copy()
            values[indices] = _input_scales(name, scale, len(indices))
            values = usable_input_scales(name, values)
            if role == "up" and self._same_input and (values != values[0]).any():
                raise ValueError(
                    f"{name} must stay the same for all experts: they were packed with one value, "
                    "and captured graphs rely on that. Pack the experts again"
                )
            writes.append(Write(held, upload(values, held.place)))
        return writes

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedExperts":
        return replace(
            self,
            _gate_up=self._gate_up._map(change),
            _down=self._down._map(change),
            _biases=tuple(t if t is None else change(t) for t in self._biases),
            _input_scales=tuple(t if t is None else change(t) for t in self._input_scales),
        )

    def _require_serves(self, precision: str) -> None:
        self._down._require_serves("experts", precision)
        if precision == "w4a4" and self._input_scales[0] is None:
            raise ValueError("precision 'w4a4' needs experts that were packed with input scales")

    def _operands(self, precision: str) -> tuple[object, ...]:
        """As the native operators take them."""
        self._require_serves(precision)
        down, scales = self._down, self._gate_up._global_scales
        return (
            self._gate_up._tiles,
            down._tiles,
            scales[0] if len(scales) == 2 else None,
            scales[-1],
            down._global_scales[0],
            *self._biases,
            *(self._input_scales if precision == "w4a4" else (None, None)),
            down._rows,
            down._k,
            self.num_shared,
            _native.LAYOUT_VERSION,
            self.activation,
            self.limit or 0.0,
            self._same_input,
            down._w4a8,
        )

    def __repr__(self) -> str:
        precision = "precision='w4a8', " * self._down._w4a8
        return (
            f"PackedExperts(num_experts={self.num_experts}, num_shared={self.num_shared}, "
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"gated={self.gated}, activation={self.activation!r}, {precision}"
            f"place={self._down._tiles.place})"
        )


def require_activation(activation: str, limit: float | None = None) -> float | None:
    """Returns the limit at which the activation clamps, if it does."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {activation!r}")
    if activation not in _DEFAULT_LIMITS:
        if limit is not None:
            raise ValueError(f"the activation {activation!r} takes no limit, but got {limit}")
        return None
    limit = _DEFAULT_LIMITS[activation] if limit is None else as_float("limit", limit)
    if limit is None or not float(np.finfo(np.float32).tiny) <= limit:
        raise ValueError(f"the activation {activation!r} needs a positive limit, but got {limit}")
    return limit


def _require_beside(name: str, tensor: Tensor, up: NVFP4Tensor) -> None:
    if not tensor.place._equals(up.codes.place):
        raise ValueError(f"{name} must be on {up.codes.place} like up, but is on {tensor.place}")


def _bias(name: str, bias: Tensor | None, weight: NVFP4Tensor, up: NVFP4Tensor) -> Tensor | None:
    if bias is None:
        return None
    require_like(name, bias, ("float32",), weight.shape[:2])
    _require_beside(name, bias, up)
    return clone(bias)


def _input_scales(name: str, scale: Tensor | None, experts: int) -> NDArray[np.float32]:
    """One for each expert, on the host."""
    require_like(name, scale, ("float32",), [experts], [], [1])
    assert scale is not None
    return np.broadcast_to(scale.numpy(), experts)


def usable_input_scales(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Gives the experts that calibration never reached the largest of the other scales."""
    usable = is_usable_scale(values)
    if not usable.any():
        raise ValueError(f"{name} must hold a positive, normal number, but is {values}")
    return np.where(usable, values, values[usable].max())


def pack_experts(
    gate: NVFP4Tensor | None,
    up: NVFP4Tensor,
    down: NVFP4Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    num_shared: int = 0,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    precision: str = "w4a16",
) -> PackedExperts:
    """Repack the experts of a layer for `fused_moe`. Waits for the device, like `pack_weight`.

    An expert computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.

    Args:
        gate: `[E, I, H]`, or None for experts without one.
        up: `[E, I, H]`.
        down: `[E, H, I]`.
        activation: "silu", "gelu", "gelu_tanh" or "relu2", which is squared ReLU. Or one of two
            that need a gate, and use `g = min(gate, limit)` and `u = clip(up, -limit, limit)`:
            "clamped_swiglu" is `silu(g) * u`, and "swigluoai" is `g * sigmoid(1.702 g) * (u + 1)`.
        limit: of those two. For "swigluoai" it is 7 by default.
        num_shared: how many of the last experts are shared. `fused_moe` sends every token to
            those, and no id reaches them.
        gate_bias: float32 `[E, I]`.
        up_bias: float32 `[E, I]`.
        down_bias: float32 `[E, H]`.
        up_input_scale: for `precision="w4a4"`, ModelOpt's `input_scale` of gate and up: float32
            `[E]`, or one value for all. An expert that calibration never reached may have zero, a
            subnormal, infinity or NaN. It gets the largest of the other scales.
        down_input_scale: the same for down.
        precision: as for `pack_weight`.
    """
    first = {"up": up} if gate is None else {"gate": gate, "up": up}
    for name, q in {"up": up, **first, "down": down}.items():
        require_type(name, q, NVFP4Tensor)
        _require_beside(name, q.codes, up)
    limit, w4a8 = require_activation(activation, limit), as_precision(precision) == "w4a8"
    if gate is None and limit is not None:
        raise ValueError(f"the activation {activation!r} needs a gate, but gate is None")
    if gate is None and gate_bias is not None:
        raise ValueError("gate_bias needs a gate, but gate is None")
    if len(up.shape) != 3:
        raise ValueError(f"up must have shape [E, I, H], but has {up.shape}")
    experts, intermediate, hidden = up.shape
    if down.shape != (expected := [experts, hidden, intermediate]):
        raise ValueError(f"down must have shape {expected} to match up, but has {down.shape}")
    num_shared = as_int("num_shared", num_shared)
    if not 0 <= num_shared < experts:
        raise ValueError(f"num_shared must leave some of {experts} experts, but is {num_shared}")

    biases = (
        _bias("gate_bias", gate_bias, up, up),
        _bias("up_bias", up_bias, up, up),
        _bias("down_bias", down_bias, down, up),
    )
    input_scales: tuple[Tensor | None, ...] = (None, None)
    same_input = False
    if up_input_scale is not None or down_input_scale is not None:
        given = {"up_input_scale": up_input_scale, "down_input_scale": down_input_scale}
        of_up, of_down = (
            usable_input_scales(name, _input_scales(name, scale, experts))
            for name, scale in given.items()
        )
        input_scales = tuple(upload(scales, up.codes.place) for scales in (of_up, of_down))
        same_input = bool((of_up == of_up[0]).all())
    weights = _pack(first, w4a8), _pack({"down": down}, w4a8)
    return PackedExperts(*weights, activation, num_shared, limit, biases, input_scales, same_input)
