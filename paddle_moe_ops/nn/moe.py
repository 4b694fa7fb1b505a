"""The MoE block of a transformer layer."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint import BFLOAT16_BITS, MoEConfig, MoEReader
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional.pack import require_activation
from paddle_moe_ops.functional.quantize import BLOCK_SIZE
from paddle_moe_ops.nn.packed_layer import PackedLayer, State

_ROUTER, _BIAS = "gate.weight", "gate.e_score_correction_bias"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _keys(projection: str) -> list[str]:
    """The state dict's names for codes, block scales and global scale: ModelOpt's, stacked."""
    return [f"experts.{projection}.weight{suffix}" for suffix in ("", "_scale", "_scale_2")]


class _Weights(NamedTuple):
    router: Tensor
    bias: Tensor | None
    experts: F.PackedExperts


class NVFP4MoE(PackedLayer[_Weights]):
    """A router, routed experts and shared experts, for inference. `[..., H]` to `[..., H]`.

    A new layer's weights are zero: use `from_pretrained` or `set_state_dict`.

    Args:
        hidden_size: H, a multiple of 16.
        intermediate_size: of one expert, a multiple of 16.
        num_experts: routed ones.
        top_k: of those, how many a token visits.
        num_shared_experts: how many more experts every token visits.
        correction_bias: whether the router has one.
        precision: "w4a16", which keeps 16-bit activations and is exact in the weights.

    The other arguments are those of `pack_experts` and `moe_route`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        num_shared_experts: int = 0,
        activation: str = "silu",
        scoring: str = "softmax",
        correction_bias: bool = False,
        n_group: int = 1,
        topk_group: int = 1,
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        precision: str = "w4a16",
    ) -> None:
        super().__init__()
        if precision != "w4a16":
            raise ValueError(f"precision must be 'w4a16', but is {precision!r}")
        for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
            if as_int(name, size) <= 0 or size % BLOCK_SIZE:
                raise ValueError(f"{name} must be a positive multiple of 16, but is {size}")
        if not 0 < as_int("top_k", top_k) <= as_int("num_experts", num_experts):
            raise ValueError(f"top_k must be 1 to num_experts = {num_experts}, but is {top_k}")
        if as_int("num_shared_experts", num_shared_experts) < 0:
            raise ValueError(
                f"num_shared_experts must not be negative, but is {num_shared_experts}"
            )
        require_activation(activation)
        self.precision = precision
        self.config = MoEConfig(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_experts=num_experts,
            top_k=top_k,
            num_shared_experts=num_shared_experts,
            activation=activation,
            scoring=scoring,
            correction_bias=correction_bias,
            n_group=n_group,
            topk_group=topk_group,
            renormalize=renormalize,
            routed_scaling_factor=routed_scaling_factor,
        )
        # The operator knows which routing options go together: ask it now, with no tokens.
        self._choose(
            paddle.to_tensor(np.zeros((0, num_experts), np.float32), place=paddle.CPUPlace()), None
        )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        layer: int,
        *,
        precision: str = "w4a16",
        tp_group: Any = None,
        ep_group: Any = None,
    ) -> "NVFP4MoE":
        """Load the block of layer number `layer` from a ModelOpt checkpoint, to the current device.

        Raises `CheckpointError`, a `ValueError`, for a file that is damaged or of another kind.
        """
        if tp_group is not None or ep_group is not None:
            raise ValueError("tp_group and ep_group must be None: a block runs on one device")
        reader = MoEReader(folder_or_hub_id, layer)
        block = cls(**asdict(reader.config), precision=precision)
        block._packed = block._assemble(
            reader.router(), reader.correction_bias(), reader.projection
        )
        return block

    @property
    def experts(self) -> F.PackedExperts:
        """For `fused_moe`, with routing of your own."""
        return self._weights().experts

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and weights `[..., top_k]` of each token's routed experts."""
        router, bias, _ = self._weights()
        return self._choose(F.router_logits(x, router), bias)

    def _choose(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return F.moe_route(
            logits,
            self.config.top_k,
            scoring=self.config.scoring,
            correction_bias=bias,
            n_group=self.config.n_group,
            topk_group=self.config.topk_group,
            renormalize=self.config.renormalize,
            routed_scaling_factor=self.config.routed_scaling_factor,
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.fused_moe(x, self.experts, *self.route(x))

    def extra_repr(self) -> str:
        c = self.config
        return (
            f"hidden_size={c.hidden_size}, intermediate_size={c.intermediate_size}, "
            f"num_experts={c.num_experts}, top_k={c.top_k}, "
            f"num_shared_experts={c.num_shared_experts}, precision={self.precision}"
        )

    def _assemble(
        self,
        router: NDArray[Any],
        bias: NDArray[Any] | None,
        projection: Callable[[str], Iterable[NDArray[Any]]],
    ) -> _Weights:
        # One at a time, so that the host holds a single stack.
        gate, up, down = (F.NVFP4Tensor(*map(self._upload, projection(p))) for p in _PROJECTIONS)
        c = self.config
        experts = F.pack_experts(
            gate, up, down, activation=c.activation, num_shared=c.num_shared_experts
        )
        return _Weights(self._upload(router), None if bias is None else self._upload(bias), experts)

    def _blank_state(self) -> State:
        c = self.config
        state: State = {_ROUTER: np.zeros((c.num_experts, c.hidden_size), BFLOAT16_BITS)}
        if c.correction_bias:
            state[_BIAS] = np.zeros(c.num_experts, np.float32)
        stack, wide = c.num_experts + c.num_shared_experts, (c.intermediate_size, c.hidden_size)
        for projection, (n, k) in zip(_PROJECTIONS, (wide, wide, wide[::-1]), strict=True):
            codes, scales, global_scale = _keys(projection)
            state[codes] = np.zeros((stack, n, k // 2), np.uint8)
            state[scales] = np.zeros((stack, n, k // BLOCK_SIZE), np.uint8)
            state[global_scale] = np.ones(stack, np.float32)
        return state

    def _pack(self, state: State) -> _Weights:
        for name, blank in self._blank_state().items():
            allowed = (blank.dtype, np.float16, np.float32) if name == _ROUTER else (blank.dtype,)
            if state[name].dtype not in allowed:
                expected = "bfloat16, float16 or float32" if name == _ROUTER else blank.dtype
                raise TypeError(f"{name} must be {expected}, but is {state[name].dtype}")
            if blank.dtype == np.float32 and not np.isfinite(state[name]).all():
                raise ValueError(f"{name} must be finite")
        return self._assemble(
            state[_ROUTER], state.get(_BIAS), lambda p: map(state.__getitem__, _keys(p))
        )

    def _unpack(self, weights: _Weights) -> State:
        state = {_ROUTER: weights.router.numpy()}
        if weights.bias is not None:
            state[_BIAS] = weights.bias.numpy()
        for projection, q in zip(_PROJECTIONS, weights.experts.unpack(), strict=True):
            assert q is not None
            arrays = (q.codes.numpy(), q.scales.numpy(), q.global_scale.numpy())
            state.update(zip(_keys(projection), arrays, strict=True))
        return state

    def _map(self, weights: _Weights, change: Callable[[Tensor], Tensor]) -> _Weights:
        router, bias, experts = weights
        return _Weights(
            change(router), None if bias is None else change(bias), experts._map(change)
        )
