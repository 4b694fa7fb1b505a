"""All that the plugin changes in FastDeploy, which has no registry of quantization methods.

Each wrapper gets the original first, and leaves other methods and other checkpoints to it.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from paddle_moe_ops._integrations.fastdeploy import model_config
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import (
    CheckpointIndex,
    find_shards,
    holds_nvfp4,
)
from paddle_moe_ops._integrations.fastdeploy.settings import FROM_CHECKPOINT, ON_LOAD

Function = Callable[..., Any]
_EXECUTOR = "fastdeploy.model_executor"


def _get_quantization_config(config_class: type, original: Function, quantization: str) -> Any:
    return config_class if quantization in (FROM_CHECKPOINT, ON_LOAD) else original(quantization)


def _read_model_config(original: Function, self: Any) -> None:
    original(self)
    chosen = self.quantization
    if holds_nvfp4(self.model):
        model_config.declare_nvfp4(self)
        model_config.translate_transformers_5(self)
    elif (chosen.get("quantization") if isinstance(chosen, dict) else chosen) == ON_LOAD:
        model_config.translate_transformers_5(self)


def _get_weight_iterator(original: Function, model_path: str, *args: Any, **kwargs: Any) -> Any:
    tensors = original(model_path, *args, **kwargs)
    shards = find_shards(model_path) if holds_nvfp4(model_path) else None
    return CheckpointIndex(shards).translate(tensors) if shards else tensors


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


def install(config_class: type) -> None:
    """Have FastDeploy serve our quantization methods with `config_class`.

    Changes nothing unless every original is there, with the first argument expected of it.
    """
    get_config = functools.partial(_get_quantization_config, config_class)
    rename_suffixes = functools.partial(_rename_suffixes, config_class)
    wrappers: dict[tuple[str, str], Function] = {
        (f"{_EXECUTOR}.layers.quantization", "get_quantization_config"): get_config,
        ("fastdeploy.config", "ModelConfig.read_model_config"): _read_model_config,
        (f"{_EXECUTOR}.load_weight_utils", "get_weight_iterator"): _get_weight_iterator,
        (f"{_EXECUTOR}.utils", "is_pre_sliced_weight"): _is_pre_sliced_weight,
        (f"{_EXECUTOR}.utils", "rename_offline_ckpt_suffix_to_fd_suffix"): rename_suffixes,
    }
    found = [(*_find(*place, wrapper), wrapper) for place, wrapper in wrappers.items()]
    for owner, name, wrapper in found:
        _replace(owner, name, wrapper)


def _find(module: str, path: str, wrapper: Function) -> tuple[Any, str]:
    class_name, _, name = path.rpartition(".")
    expected = list(inspect.signature(wrapper).parameters)[1]
    try:
        owner = importlib.import_module(module)
        owner = getattr(owner, class_name) if class_name else owner
        if list(inspect.signature(getattr(owner, name)).parameters)[:1] != [expected]:
            raise TypeError("its arguments have changed")
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"it needs {module}.{path}({expected}), as in FastDeploy 2.5 and 2.6: {error}"
        ) from error
    return owner, name


def _replace(owner: Any, name: str, wrapper: Function) -> None:
    original = getattr(owner, name)
    if getattr(original, "wrapped_by", None) == __name__:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["wrapped_by"] = __name__
    # Modules that are loaded already may have imported the original by name.
    modules = [module for key, module in sys.modules.copy().items() if key.startswith("fastdeploy")]
    for holder in filter(None, (owner, *modules)):
        if vars(holder).get(name) is original:
            setattr(holder, name, wrapped)
