"""What the methods of MoE and linear layers share."""

import itertools
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._integrations.fastdeploy.names import title_of
from paddle_moe_ops._integrations.fastdeploy.settings import is_deterministic
from paddle_moe_ops.functional._inplace import as_parameter

Packed = TypeVar("Packed", F.PackedExperts, F.PackedWeight)


class QuantConfig(Protocol):
    """What a method reads of `NVFP4Config`."""

    quantize_on_load: bool
    method: str
    precision: str


class Method(Generic[Packed]):
    """The layer holds the state: `nvfp4_loader` while it loads, and `nvfp4_packed` afterwards.

    Attributes:
        batch_invariant: for the operators. It is whether `FD_DETERMINISTIC_MODE` was on when the
            method was made.
    """

    def __init__(self, quant_config: QuantConfig) -> None:
        self.quant_config = quant_config
        self.batch_invariant = is_deterministic()

    def process_weights_after_loading(self, layer: Any) -> None:
        """Check that all has arrived, and replace the layer's parameters by packed ones."""
        if hasattr(layer, "nvfp4_packed"):
            return
        packed = layer.nvfp4_loader.finish()
        del layer.nvfp4_loader
        numbers = itertools.count()

        def register(tensor: Tensor) -> Tensor:
            # FastDeploy defragments memory by moving every parameter, in place, and back.
            return layer.add_parameter(f"nvfp4_packed_{next(numbers)}", as_parameter(tensor))

        layer.nvfp4_packed = packed._map(register)

    def process_loaded_weights(self, layer: Any, *_: Any) -> NoReturn:
        """Only FastDeploy's legacy loader calls this."""
        raise NotImplementedError(
            f"{title_of(layer)} is NVFP4, which needs FastDeploy's --load-choices default_v1"
        )

    process_prequanted_weights = process_loaded_weights

    def _method_on_load(self) -> str | None:
        return self.quant_config.method if self.quant_config.quantize_on_load else None

    def _options(self) -> dict[str, Any]:
        """For the operators."""
        return {"precision": self.quant_config.precision, "batch_invariant": self.batch_invariant}

    def _packed(self, layer: Any) -> Packed:
        packed: Packed | None = getattr(layer, "nvfp4_packed", None)
        if packed is None:
            raise RuntimeError(
                f"{title_of(layer)} needs process_weights_after_loading before it runs"
            )
        return packed

    def _require_blocks(self, layer: Any, **sizes: int) -> None:
        for name, size in sizes.items():
            if size <= 0 or size % BLOCK_SIZE:
                raise ValueError(
                    f"{title_of(layer)} has {name} {size} on this rank, "
                    f"but NVFP4 needs a positive multiple of {BLOCK_SIZE}"
                )
