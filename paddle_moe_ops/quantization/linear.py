"""The method of a linear layer."""

from typing import Any

from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy.linear_loader import LinearLoader
from paddle_moe_ops._integrations.fastdeploy.settings import require_servable
from paddle_moe_ops.quantization.method import Method


class NVFP4LinearMethod(Method[F.PackedWeight]):
    """For a layer with `weight_shape`, `[K, N]` on this rank, and perhaps a `bias`."""

    def create_weights(self, layer: Any, **attributes: Any) -> None:
        """Add `weight`, `weight_scale`, `weight_scale_2` and `input_scale`, like ModelOpt's."""
        from_floats = self.quant_config.quantize_on_load
        require_servable(layer, dense=True, from_floats=from_floats)
        k, n = layer.weight_shape
        self._require_blocks(layer, input_size=k, output_size=n)
        method, precision = self._method_on_load(), self.quant_config.precision
        layer.nvfp4_loader = LinearLoader(layer, attributes, method, precision)

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        bias = layer.bias if getattr(layer, "with_bias", False) else None
        return F.nvfp4_linear(x, self._packed(layer), bias, **self._options())
