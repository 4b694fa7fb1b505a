"""Routed experts alone, for a block that has a router of its own."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.functional._arguments import as_int, dtype_name
from paddle_moe_ops.nn import stacks
from paddle_moe_ops.nn.packed_layer import PackedLayer, State


class NVFP4Experts(PackedLayer[F.PackedExperts]):
    """E gated SiLU experts, for inference. A new layer's weights are zero: use `set_state_dict`.

    Args:
        hidden_size: H, a multiple of 16.
        intermediate_size: of one expert, a multiple of 16.
        num_experts: E.
    """

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int) -> None:
        super().__init__()
        stacks.require_sizes(hidden_size, intermediate_size)
        if as_int("num_experts", num_experts) <= 0:
            raise ValueError(f"num_experts must be positive, but is {num_experts}")
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_experts = num_experts

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """As `fused_moe`, but takes 16-bit routing weights too, at the cost of Paddle's cast."""
        is_tensor = paddle.is_tensor(topk_weights)
        if is_tensor and dtype_name(topk_weights.dtype).lower().endswith("float16"):
            topk_weights = topk_weights.astype("float32")
        return F.fused_moe(x, self._weights(), topk_ids, topk_weights)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, precision=w4a16"
        )

    def _blank_state(self) -> State:
        blank = stacks.blank(self.num_experts, self.hidden_size, self.intermediate_size)
        return stacks.named("", blank)

    def _pack(self, state: State) -> F.PackedExperts:
        for name, blank in self._blank_state().items():
            stacks.require_like(name, state[name], blank)
        gate, up, down = (
            F.NVFP4Tensor(*(self._upload(state[key]) for key in stacks.keys(projection)))
            for projection in stacks.PROJECTIONS.values()
        )
        return F.pack_experts(gate, up, down)

    def _unpack(self, weights: F.PackedExperts) -> State:
        return stacks.named("", stacks.unpacked(weights))

    def _map(self, weights: F.PackedExperts, change: Callable[[Tensor], Tensor]) -> F.PackedExperts:
        return weights._map(change)
