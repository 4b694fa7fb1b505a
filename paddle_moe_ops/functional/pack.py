"""Weights repacked for the kernels. The layout is private, and may change with any release."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int, require_type
from paddle_moe_ops.functional.quantize import NVFP4Tensor

ACTIVATIONS = ("silu",)


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `pack_weight` returns. It shares no memory with its source."""

    _units: Tensor
    _global_scales: tuple[Tensor, ...]  # of each part; two parts (gate and up) alternate their rows
    _rows: int  # of one part
    _k: int

    @property
    def shape(self) -> list[int]:
        """`[N, K]` or `[E, N, K]`."""
        return [*self._units.shape[:-3], self._rows, self._k]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self._units.shape) + sum(
            4 * math.prod(s.shape) for s in self._global_scales
        )

    def unpack(self) -> NVFP4Tensor:
        """The same values in the checkpoint layout. Codes under a zero scale come back as zeros."""
        return self._unpack(0)

    def _unpack(self, part: int) -> NVFP4Tensor:
        sizes = (self._rows, self._k, len(self._global_scales), part)
        codes, scales = _native.call("unpack", {"units": self._units}, *sizes)
        return NVFP4Tensor(codes, scales, _copy(self._global_scales[part]))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        scales = tuple(map(change, self._global_scales))
        return replace(self, _units=change(self._units), _global_scales=scales)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, place={self._units.place})"


@dataclass(frozen=True, eq=False, repr=False)
class PackedExperts:
    """What `pack_experts` returns. It shares no memory with its sources."""

    _gate_up: PackedWeight
    _down: PackedWeight
    activation: str
    num_shared: int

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
        return self._gate_up.nbytes + self._down.nbytes

    def unpack(self) -> tuple[NVFP4Tensor | None, NVFP4Tensor, NVFP4Tensor]:
        """Gate, up and down, as `PackedWeight.unpack` gives them."""
        gate = self._gate_up._unpack(0) if self.gated else None
        return gate, self._gate_up._unpack(int(self.gated)), self._down.unpack()

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedExperts":
        return replace(self, _gate_up=self._gate_up._map(change), _down=self._down._map(change))

    def __repr__(self) -> str:
        return (
            f"PackedExperts(num_experts={self.num_experts}, num_shared={self.num_shared}, "
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"gated={self.gated}, activation={self.activation!r}, place={self._down._units.place})"
        )


def require_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {activation!r}")


def _copy(tensor: Tensor) -> Tensor:
    return _native.call("copy", {"global_scale": tensor})[0]


def _pack(**parts: NVFP4Tensor) -> PackedWeight:
    even, *odd = parts.values()
    odd_tensors = (odd[0].codes, odd[0].scales) if odd else (None, None)
    tensors = {"codes": even.codes, "scales": even.scales}
    (units,) = _native.call("pack", tensors, *odd_tensors, list(parts))
    rows, k = even.shape[-2:]
    return PackedWeight(units, tuple(_copy(q.global_scale) for q in parts.values()), rows, k)


def pack_weight(q: NVFP4Tensor) -> PackedWeight:
    """Repack `[N, K]` or `[E, N, K]`, with N and K multiples of 16.

    Waits for the device, to refuse NaN and negative block scales with a `ValueError`.
    """
    require_type("q", q, NVFP4Tensor)
    if len(q.shape) > 3:
        raise ValueError(f"q must have shape [N, K] or [E, N, K], but has {q.shape}")
    return _pack(q=q)


def pack_experts(
    gate: NVFP4Tensor | None,
    up: NVFP4Tensor,
    down: NVFP4Tensor,
    *,
    activation: str = "silu",
    num_shared: int = 0,
) -> PackedExperts:
    """Repack the experts of a layer for `fused_moe`. Waits for the device, like `pack_weight`.

    An expert computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.

    Args:
        gate: `[E, I, H]`, or None for experts without one.
        up: `[E, I, H]`.
        down: `[E, H, I]`.
        activation: "silu".
        num_shared: how many of the last experts are shared. `fused_moe` sends every token to
            those, with weight 1, and no id reaches them.
    """
    first = {"up": up} if gate is None else {"gate": gate, "up": up}
    for name, q in {**first, "down": down}.items():
        require_type(name, q, NVFP4Tensor)
        if not q.codes.place._equals(up.codes.place):
            raise ValueError(
                f"{name} must be on {up.codes.place} like up, but is on {q.codes.place}"
            )
    require_activation(activation)
    if len(up.shape) != 3:
        raise ValueError(f"up must have shape [E, I, H], but has {up.shape}")
    experts, intermediate, hidden = up.shape
    if down.shape != (expected := [experts, hidden, intermediate]):
        raise ValueError(f"down must have shape {expected} to match up, but has {down.shape}")
    num_shared = as_int("num_shared", num_shared)
    if not 0 <= num_shared < experts:
        raise ValueError(f"num_shared must leave some of {experts} experts, but is {num_shared}")
    return PackedExperts(_pack(**first), _pack(down=down), activation, num_shared)
