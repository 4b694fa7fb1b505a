"""Putting wrappers around FastDeploy's functions. A wrapper gets the original first."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def wrap_all(wrappers: dict[tuple[str, str], Function]) -> None:
    """By module and name. Changes nothing unless each original has the expected first argument."""
    found = [(*_find(*place, wrapper), wrapper) for place, wrapper in wrappers.items()]
    for owner, name, wrapper in found:
        wrap(owner, name, wrapper)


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


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Does nothing the second time."""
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
