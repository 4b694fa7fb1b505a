"""Routed experts alone, for a block that has a router of its own."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._weights.submodules import Experts, require_widths
from paddle_moe_ops.functional._arguments import as_int, as_precision, dtype_name
from paddle_moe_ops.nn.packed_layer import PackedLayer


class NVFP4Experts(PackedLayer):
    """E gated SiLU experts, for inference. A new layer's weights are zero: use `set_state_dict`.

    Args:
        hidden_size: H, a multiple of 16.
        intermediate_size: of one expert, a multiple of 16.
        num_experts: E.
        precision: as for `NVFP4MoE`.
        batch_invariant: the same.
    """

    _REBUILT = (*PackedLayer._REBUILT, "_experts")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        precision: str = "w4a16",
        batch_invariant: bool = False,
    ) -> None:
        require_widths(hidden_size=hidden_size, intermediate_size=intermediate_size)
        if as_int("num_experts", num_experts) <= 0:
            raise ValueError(f"num_experts must be positive, but is {num_experts}")
        sizes = num_experts, hidden_size, intermediate_size
        experts = Experts("", *sizes, precision=as_precision(precision))
        super().__init__({"experts": experts})
        self._experts, self.precision = experts, precision
        self.batch_invariant = bool(batch_invariant)
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_experts = num_experts

    @property
    def experts(self) -> F.PackedExperts:
        """The packed weights, for `update_` or `fused_moe`."""
        experts: F.PackedExperts = self._store.weights()["experts"]
        return experts

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """As `fused_moe`, but takes 16-bit routing weights too, at the cost of Paddle's cast."""
        is_tensor = paddle.is_tensor(topk_weights)
        if is_tensor and dtype_name(topk_weights.dtype).lower().endswith("float16"):
            topk_weights = topk_weights.astype("float32")
        arguments = self._store.weights()["experts"], x, topk_ids, topk_weights
        return self._experts.run(*arguments, batch_invariant=self.batch_invariant)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, precision={self.precision}"
        ) + ", batch_invariant=True" * self.batch_invariant

    def _settings(self) -> dict[str, Any]:
        names = "hidden_size", "intermediate_size", "num_experts", "precision", "batch_invariant"
        return {name: getattr(self, name) for name in names}

    def _rebuild(self, settings: dict[str, Any], attributes: dict[str, Any]) -> None:
        NVFP4Experts.__init__(self, **settings)
