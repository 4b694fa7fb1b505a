"""The steps from a checkpoint to packed weights, which MoE and linear layers share."""

import itertools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.quantization.intake import Intake
from paddle_moe_ops.quantization.names import name_of

if TYPE_CHECKING:
    from paddle_moe_ops.quantization.config import NVFP4Config

Packed = TypeVar("Packed", F.PackedExperts, F.PackedWeight)


class Method(ABC, Generic[Packed]):
    """The layer holds the state: `nvfp4_intakes` while it loads, and `nvfp4_packed` afterwards."""

    def __init__(self, quant_config: "NVFP4Config") -> None:
        self.quant_config = quant_config

    def process_weights_after_loading(self, layer: Any) -> None:
        """Check that all has arrived, and replace the layer's parameters by packed ones."""
        if hasattr(layer, "nvfp4_packed"):
            return
        try:
            packed = self._pack(layer, *layer.nvfp4_intakes)
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{_title(layer)}: {error}") from error
        for intake in layer.nvfp4_intakes:
            intake.release()
        del layer.nvfp4_intakes
        numbers = itertools.count()

        def register(tensor: Tensor) -> Tensor:
            # FastDeploy defragments memory by moving every parameter, in place, and back.
            parameter = EagerParamBase(tensor.shape, tensor.dtype, trainable=False)
            tensor._share_underline_tensor_to(parameter)
            return layer.add_parameter(f"nvfp4_packed_{next(numbers)}", parameter)

        layer.nvfp4_packed = packed._map(register)

    def process_loaded_weights(self, layer: Any, *_: Any) -> NoReturn:
        """The way in for FastDeploy's legacy loader."""
        raise NotImplementedError(
            f"{_title(layer)} is NVFP4, which needs FastDeploy's --load-choices default_v1"
        )

    process_prequanted_weights = process_loaded_weights

    @abstractmethod
    def _pack(self, layer: Any, *intakes: Intake) -> Packed: ...

    def _intake(self, layer: Any, stem: str, attributes: dict[str, Any]) -> Intake:
        return Intake(
            layer,
            stem,
            _title(layer),
            attributes.get("weight_loader"),
            from_floats=self.quant_config.quantize_on_load,
            transposed=attributes.get("model_format") == "paddle",
        )

    def _packed(self, layer: Any) -> Packed:
        packed: Packed | None = getattr(layer, "nvfp4_packed", None)
        if packed is None:
            raise RuntimeError(
                f"{_title(layer)} needs process_weights_after_loading before it runs"
            )
        return packed

    def _require_blocks(self, layer: Any, **sizes: int) -> None:
        for name, size in sizes.items():
            if size <= 0 or size % BLOCK_SIZE:
                raise ValueError(
                    f"{_title(layer)} has {name} {size} on this rank, "
                    f"but NVFP4 needs a positive multiple of {BLOCK_SIZE}"
                )


def _title(layer: Any) -> str:
    return name_of(layer) or type(layer).__name__
