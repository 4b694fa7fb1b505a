"""All that the plugin changes in FastDeploy, which has no registry of quantization methods.

Each wrapper gets the original first, and leaves other methods and other checkpoints to it.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from paddle_moe_ops.quantization import model_config
from paddle_moe_ops.quantization.config import FROM_CHECKPOINT, ON_LOAD, NVFP4Config
from paddle_moe_ops.quantization.contents import Contents, find_shards, holds_nvfp4

Function = Callable[..., Any]


def _get_quantization_config(original: Function, quantization: str) -> Any:
    return NVFP4Config if quantization in (FROM_CHECKPOINT, ON_LOAD) else original(quantization)


def _read_model_config(original: Function, self: Any) -> None:
    original(self)
    chosen = self.quantization
    if holds_nvfp4(self.model):
        model_config.declare_nvfp4(self)
        model_config.respell(self)
    elif (chosen.get("quantization") if isinstance(chosen, dict) else chosen) == ON_LOAD:
        model_config.respell(self)


def _get_weight_iterator(original: Function, model_path: str, *args: Any, **kwargs: Any) -> Any:
    tensors = original(model_path, *args, **kwargs)
    shards = find_shards(model_path) if holds_nvfp4(model_path) else None
    return Contents(shards).translate(tensors) if shards else tensors


def _is_pre_sliced_weight(original: Function, model_path: str) -> bool:
    """If true, a worker turns to the legacy loader, though the default one reads rank folders."""
    return original(model_path) and not holds_nvfp4(model_path)


def _rename_suffixes(original: Function, fd_config: Any, *args: Any, **kwargs: Any) -> Any:
    """There are none to rename. In 2.5 the original raises for every method that is not FP8."""
    if isinstance(fd_config.quant_config, NVFP4Config):
        return lambda name, is_moe: name
    return original(fd_config, *args, **kwargs)


_EXECUTOR = "fastdeploy.model_executor"
_WRAPPERS: dict[tuple[str, str], Function] = {
    (f"{_EXECUTOR}.layers.quantization", "get_quantization_config"): _get_quantization_config,
    ("fastdeploy.config", "ModelConfig.read_model_config"): _read_model_config,
    (f"{_EXECUTOR}.load_weight_utils", "get_weight_iterator"): _get_weight_iterator,
    (f"{_EXECUTOR}.utils", "is_pre_sliced_weight"): _is_pre_sliced_weight,
    (f"{_EXECUTOR}.utils", "rename_offline_ckpt_suffix_to_fd_suffix"): _rename_suffixes,
}


def install() -> None:
    """Changes nothing unless every original is there, with the first argument expected of it."""
    found = [(*_find(*place, wrapper), wrapper) for place, wrapper in _WRAPPERS.items()]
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
    if getattr(original, "wrapped_by", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["wrapped_by"] = wrapper
    # Modules that are loaded already may have imported the original by name.
    modules = [module for key, module in sys.modules.copy().items() if key.startswith("fastdeploy")]
    for holder in filter(None, (owner, *modules)):
        if vars(holder).get(name) is original:
            setattr(holder, name, wrapped)
