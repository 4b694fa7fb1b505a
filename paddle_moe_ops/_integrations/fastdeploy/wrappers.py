"""All that the plugin changes in FastDeploy, which has no registry of quantization methods.

Each wrapper gets the original first, and leaves other methods and other checkpoints to it.
"""

from functools import partial
from typing import Any

from paddle_moe_ops._integrations.fastdeploy import (
    fp8_on_load,
    logs,
    mix_quant,
    model_config,
    peer_memory,
    tokenizer,
    yarn,
)
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import (
    CheckpointIndex,
    find_shards,
    holds_nvfp4,
    require_downloaded,
    restate,
)
from paddle_moe_ops._integrations.fastdeploy.patching import Function, wrap_all
from paddle_moe_ops._integrations.fastdeploy.restatement import restatement_of
from paddle_moe_ops._integrations.fastdeploy.settings import FROM_CHECKPOINT, ON_LOAD, served

_EXECUTOR = "fastdeploy.model_executor"
_MIX_QUANT = f"{_EXECUTOR}.layers.quantization.mix_quant"
_restated: set[str] = set()  # of the folders that are served, those whose layouts are restated


def _get_quantization_config(config_class: type, original: Function, quantization: str) -> Any:
    return config_class if quantization in (FROM_CHECKPOINT, ON_LOAD) else original(quantization)


def _read_model_config(original: Function, self: Any) -> None:
    original(self)
    served.discard(str(self.model))
    _restated.discard(str(self.model))
    restatement_of.cache_clear()
    flag = self.quantization
    flag = flag if isinstance(flag, dict) else {"quantization": flag}
    self.holds_nvfp4 = holds_nvfp4(self.model)
    is_asked = flag.get("quantization") == ON_LOAD or mix_quant.names_nvfp4(flag)
    if is_asked and not self.holds_nvfp4:
        fp8_on_load.undeclare(self)
    if self.holds_nvfp4:
        model_config.declare_nvfp4(self, flag)
    elif mix_quant.names_nvfp4(chosen := self.quantization_config or flag):
        mix_quant.require_floats(self.model, chosen)
        require_downloaded(self.model)
    elif flag.get("quantization") == ON_LOAD:
        require_downloaded(self.model)
    else:
        return
    served.add(str(self.model))
    if self.model_format == "torch":  # in Paddle's format, FastDeploy expects `[in, out]`
        _restated.add(str(self.model))
    model_config.translate_transformers_5(self)
    tokenizer.translate_transformers_5(self.model)


def _get_weight_iterator(original: Function, model_path: str, *args: Any, **kwargs: Any) -> Any:
    tensors = original(model_path, *args, **kwargs)
    is_nvfp4 = holds_nvfp4(model_path)
    block = fp8_on_load.block_of(model_path) if model_path in served and not is_nvfp4 else None
    if (is_nvfp4 or block) and (shards := find_shards(model_path)):
        return CheckpointIndex(shards, restatement_of(model_path), block).translate(tensors)
    return restate(restatement_of(model_path), tensors) if model_path in _restated else tensors


def _is_pre_sliced_weight(original: Function, model_path: str) -> bool:
    """Keeps an NVFP4 checkpoint in rank folders on the default loader, which can read it.

    Where this is true, a worker switches to the legacy loader.
    """
    return original(model_path) and not holds_nvfp4(model_path)


def _rename_suffixes(
    config_class: type, original: Function, fd_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Our suffixes need no renaming. In 2.5 the original raises for every method but FP8."""
    if isinstance(fd_config.quant_config, config_class):
        return lambda name, is_moe: name
    return original(fd_config, *args, **kwargs)


def _process_final_after_loading(original: Function, model: Any, fd_config: Any) -> None:
    original(model, fd_config)
    mix_quant.finish(model, fd_config.quant_config)
    peer_memory.require_one_transport(model, fd_config)
    logs.report_loaded(model)
    restatement_of.cache_clear()  # which lets go of the files' headers


def install(config_class: type) -> None:
    """Have FastDeploy serve our quantization methods with `config_class`."""
    wrap_all(wrappers_for(config_class))


def wrappers_for(config_class: type) -> dict[tuple[str, str], Function]:
    """By the module and the name of what each wraps."""
    get_config = partial(_get_quantization_config, config_class)
    rename_suffixes = partial(_rename_suffixes, config_class)
    return {
        (f"{_EXECUTOR}.layers.quantization", "get_quantization_config"): get_config,
        ("fastdeploy.config", "ModelConfig.read_model_config"): _read_model_config,
        (f"{_EXECUTOR}.load_weight_utils", "get_weight_iterator"): _get_weight_iterator,
        (f"{_EXECUTOR}.utils", "is_pre_sliced_weight"): _is_pre_sliced_weight,
        (f"{_EXECUTOR}.utils", "rename_offline_ckpt_suffix_to_fd_suffix"): rename_suffixes,
        (f"{_EXECUTOR}.utils", "process_final_after_loading"): _process_final_after_loading,
        (f"{_EXECUTOR}.layers.rotary_embedding", "get_rope_impl"): yarn.get_rope_impl,
        (_MIX_QUANT, "MixQuantConfig.__init__"): partial(mix_quant.init, config_class),
        (_MIX_QUANT, "MixQuantConfig.get_quant_method"): mix_quant.get_quant_method,
    }
