"""Whether FastDeploy would load the plugin, told from its files.

Nothing here imports FastDeploy, which would start its logs and could report its use.
"""

import ast
import importlib.metadata
import importlib.util
import inspect
import os
from collections.abc import Iterator
from pathlib import Path

PLUGIN = "paddle_moe_ops"
_GROUP = "fastdeploy.model_register_plugins"


def find_fastdeploy() -> Path | None:
    """The package's folder. A mere folder of that name, with no `__init__.py`, does not count."""
    spec = importlib.util.find_spec("fastdeploy")
    return Path(spec.origin).parent if spec and spec.origin else None


def version_in(folder: Path) -> str:
    """Its distribution is named after the device, such as fastdeploy-gpu."""
    for distribution in importlib.metadata.distributions(path=[str(folder.parent)]):
        if (distribution.metadata["Name"] or "").lower().startswith("fastdeploy"):
            return distribution.version
    return "a source tree"


def is_selected() -> bool:
    """FastDeploy splits the variable at commas, and strips no spaces."""
    return PLUGIN in os.environ.get("FD_PLUGINS", "").split(",")


def obstacles(folder: Path) -> Iterator[str]:
    """Needs Paddle and the native code, as the plugin does."""
    from paddle_moe_ops._integrations.fastdeploy.wrappers import wrappers_for

    if not importlib.metadata.entry_points(group=_GROUP, name=PLUGIN):
        yield "FastDeploy finds it by its entry point, so install this package with pip"
    lacking = [
        f"{module}.{path}({argument})"
        for (module, path), wrapper in wrappers_for(object).items()
        if _first_argument(folder, module, path)
        != (argument := [*inspect.signature(wrapper).parameters][1])
    ]
    if lacking:
        others = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        yield f"it needs {lacking[0]}{others}, as in FastDeploy 2.5 and 2.6"


def _first_argument(folder: Path, module: str, path: str) -> str | None:
    """Of the function or method `path`, or None if the module does not define it."""
    stem = folder.parent.joinpath(*module.split("."))
    file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    for name in path.split("."):
        defined = {n.name: n for n in body if isinstance(n, ast.ClassDef | ast.FunctionDef)}
        if (node := defined.get(name)) is None:
            return None
        body = node.body
    arguments = node.args.args if isinstance(node, ast.FunctionDef) else []
    return arguments[0].arg if arguments else None
