"""NVFP4 in FastDeploy's `mix_quant`, which names one method for experts and one for dense layers.

A layer that the files hold as NVFP4 stays so. Every other layer arrives as floats, and gets the
method that the mix names for it.
"""

from typing import Any, NamedTuple

from paddle_moe_ops._integrations.fastdeploy import fp8_on_load, names, routing
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import find_shards
from paddle_moe_ops._integrations.fastdeploy.patching import Function
from paddle_moe_ops._integrations.fastdeploy.settings import FROM_CHECKPOINT, ON_LOAD, setting
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.shards import FLOATS

_MIX_QUANT = "mix_quant"
_TYPES = ("moe_quant_type", "image_moe_quant_type", "dense_quant_type")


class Configs(NamedTuple):
    """Two `NVFP4Config`s."""

    from_checkpoint: Any
    on_load: Any


def names_nvfp4(settings: dict[str, Any]) -> bool:
    """Whether `--quantization` or a `quantization_config` is a mix with one of our methods."""
    is_ours = any(settings.get(key) in (FROM_CHECKPOINT, ON_LOAD) for key in _TYPES)
    return is_ours and settings.get("quantization") == _MIX_QUANT


def require_floats(folder: str, settings: dict[str, Any]) -> None:
    """For a checkpoint with no NVFP4. FastDeploy would take quantized values for the weights."""
    if any(settings.get(key) == FROM_CHECKPOINT for key in _TYPES):
        raise ValueError(
            f"{FROM_CHECKPOINT} needs an NVFP4 checkpoint; {ON_LOAD} quantizes a 16-bit one"
        )
    shards = None if fp8_on_load.block_of(folder) else find_shards(folder)
    for name in shards or ():
        if shards and name.endswith("weight") and shards.dtype(name) not in FLOATS:
            raise CheckpointError(
                f"{name} is {shards.dtype(name)}, but {_MIX_QUANT} with {ON_LOAD} needs a "
                "16-bit, block-FP8 or NVFP4 checkpoint"
            )


def init(config_class: type, original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if names_nvfp4(vars(self) | {"quantization": _MIX_QUANT}):
        on_load = config_class(quantize_on_load=True, quantize_dense=True)
        self.nvfp4_configs = Configs(config_class(), on_load)
        # Given any mix, FastDeploy assumes that a Hugging Face checkpoint is quantized already.
        self.is_checkpoint_bf16, self.is_quantized, self.is_moe_quantized = True, False, False


def get_quant_method(original: Function, self: Any, layer: Any) -> Any:
    configs: Configs | None = getattr(self, "nvfp4_configs", None)
    is_moe = names.is_moe(layer)
    if configs is None or not (is_moe or hasattr(layer, "weight_shape")):
        return original(self, layer)
    if setting(layer, "model_config.holds_nvfp4") and configs.from_checkpoint.is_nvfp4(layer):
        return configs.from_checkpoint.get_quant_method(layer)
    if is_moe:
        chosen = self.image_moe_quant_type if names.is_for_images(layer) else self.moe_quant_type
    else:
        chosen = self.dense_quant_type
    if chosen == ON_LOAD:
        return configs.on_load.get_quant_method(layer)
    if is_moe:
        routing.require_fastdeploys(layer)
    return None if chosen == FROM_CHECKPOINT else original(self, layer)


def finish(model: Any, quant_config: Any) -> None:
    """Under a mix, FastDeploy expects each layer to have finished as its last tensor arrived."""
    if not hasattr(quant_config, "nvfp4_configs"):
        return
    for name, layer in model.named_sublayers():
        if hasattr(layer, "nvfp4_loader"):
            layer.quant_method.process_weights_after_loading(layer)
        scales = (getattr(layer, f"cache_{part}_scale", None) for part in "kv")
        if any(scale is not None and not scale._is_initialized() for scale in scales):
            raise CheckpointError(
                f"FastDeploy found no scales for the quantized KV cache of {name}; "
                '"kv_cache_quant_type": "block_wise_fp8" needs none'
            )
