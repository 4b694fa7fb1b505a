"""A dense layer with NVFP4 weights."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops._weights import float_weights as floats
from paddle_moe_ops._weights.entries import BIAS, INPUT_SCALE, nvfp4_state
from paddle_moe_ops._weights.float_weights import Weight
from paddle_moe_ops._weights.submodules import Linear, require_widths
from paddle_moe_ops.checkpoint.load import quantized
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.functional._arguments import as_float, as_precision
from paddle_moe_ops.nn.packed_layer import PackedLayer


class NVFP4Linear(PackedLayer):
    """`[..., in_features]` to `[..., out_features]`, for inference.

    A new layer's weights are zero: use `from_float` or `set_state_dict`. Its state is that of a
    ModelOpt checkpoint's module, so the weight is `[out, in]`, unlike `paddle.nn.Linear`'s.

    Args:
        in_features: a multiple of 16.
        out_features: the same.
        bias: whether it has one.
        precision: "w4a16"; "w4a8", which rounds the weight and the input to FP8; or "w4a4", which
            rounds the input to NVFP4 with the state's `input_scale`.
        batch_invariant: as for `nvfp4_linear`.
    """

    _REBUILT = (*PackedLayer._REBUILT, "_linear")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        precision: str = "w4a16",
        batch_invariant: bool = False,
    ) -> None:
        require_widths(in_features=in_features, out_features=out_features)
        sizes = in_features, out_features
        linear = Linear("", *sizes, bias=bool(bias), precision=as_precision(precision))
        super().__init__({"linear": linear})
        self._linear, self.batch_invariant = linear, bool(batch_invariant)
        self.in_features, self.out_features, self.precision = in_features, out_features, precision

    @classmethod
    def from_float(
        cls,
        linear: Weight,
        *,
        precision: str = "w4a16",
        input_scale: float | None = None,
        batch_invariant: bool = False,
        method: str = "nearest",
    ) -> "NVFP4Linear":
        """Quantize a `paddle.nn.Linear`, or a weight `[in, out]`, to the current device.

        The bias keeps its dtype. "w4a4" needs `input_scale`: the largest magnitude that the input
        reaches, over 2688. `method` is that of `nvfp4_quantize`.
        """
        if (as_precision(precision) == "w4a4") != (input_scale is not None):
            raise ValueError("input_scale must be given for precision 'w4a4', and for no other")
        bias = None
        # `read` refuses a subclass, which may compute more than its weight and bias say.
        if isinstance(linear, paddle.nn.Linear) and type(linear) is paddle.nn.Linear:
            linear, bias = linear.weight, linear.bias
        weight = floats.read("linear", linear, ("in", "out"))
        inputs, outputs = weight.shape
        layer = cls(
            inputs,
            outputs,
            bias=bias is not None,
            precision=precision,
            batch_invariant=batch_invariant,
        )
        state = nvfp4_state(quantized(Stored("linear", weight.T), method))
        if bias is not None:
            state[BIAS] = floats.read("bias", bias, (outputs,))
        if input_scale is not None:
            state[INPUT_SCALE] = np.asarray(as_float("input_scale", input_scale), np.float32)
        for key, array in state.items():
            layer._store.put(key, array)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return self._linear.run(self._store.weights()["linear"], x, self.batch_invariant)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._linear.bias}, precision={self.precision}"
        ) + ", batch_invariant=True" * self.batch_invariant

    def _settings(self) -> dict[str, Any]:
        names = "in_features", "out_features", "precision", "batch_invariant"
        return {name: getattr(self, name) for name in names} | {"bias": self._linear.bias}

    def _rebuild(self, settings: dict[str, Any], attributes: dict[str, Any]) -> None:
        NVFP4Linear.__init__(self, **settings)
