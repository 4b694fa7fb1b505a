"""The order of csrc's includes and of the package's imports, read from the sources' text."""

import ast
import graphlib
import re
from importlib.util import resolve_name

# In each chain, a folder may include itself and those before it. No chain has both cpu and cuda.
CUDA = ["runtime", "ptx", "gemm", "scheduler", "moe", "comm", "kernels", "ops"]
INCLUDE_CHAINS = [
    ["common", "formats", "ops", "cpu", "binding"],
    ["common", "formats", "ops", *(f"cuda/{name}" for name in CUDA), "binding"],
]
# Likewise for the package's subpackages and top-level modules.
IMPORT_ORDER = [
    "__init__",
    "_arrays",
    "_format",
    "_mxfp4",
    "_build",
    "_needs_paddle",
    "_autograd",
    "_native",
    "functional",
    "compat",
    "checkpoint",
    "_weights",
    "distributed",
    "_integrations",
    "quantization",
    "nn",
    "fastdeploy_plugin",
    "cli",
    "__main__",
]
PACKAGE = "paddle_moe_ops"

_INCLUDE = re.compile(r'(?m)^\s*#\s*include\s*(["<])([^">]+)')
_OF_PADDLE = ("paddle/", "pybind11/", "Python.h")


def _cycles(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' -> '.join(reversed(error.args[1]))}"


def _folder_of(file):
    folders = (folder for chain in INCLUDE_CHAINS for folder in chain)
    return next((folder for folder in folders if file.startswith(f"{folder}/")), None)


def _may_include(folder, other):
    return any(
        other in chain[: chain.index(folder) + 1] for chain in INCLUDE_CHAINS if folder in chain
    )


def include_faults(csrc):
    paths = (path for path in csrc.rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu"))
    sources = {path.relative_to(csrc).as_posix(): path.read_text() for path in sorted(paths)}
    graph = {}
    for file, text in sources.items():
        if not (folder := _folder_of(file)):
            yield f"{file} is in no folder of the order"
            continue
        for bracket, header in _INCLUDE.findall(text):
            if header.startswith(_OF_PADDLE):
                if folder != "binding":
                    yield f"{file} includes {header}, but only binding may include Paddle"
            elif header in sources:
                graph.setdefault(file, []).append(header)
                if not _may_include(folder, _folder_of(header)):
                    yield f"{file} may not include {header}"
            elif bracket == '"':
                yield f"{file} includes {header}, which is no path from csrc"
    yield from _cycles(graph)


def _imports(path, package, modules):
    """The package's modules that a file imports: anywhere, so in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source in modules else ():
                yield name if (name := f"{source}.{alias.name}") in modules else source


def _part_of(module):
    return [*module.split("."), "__init__"][1]


def import_faults(folder):
    """`folder` is the package's."""
    modules = {}
    for path in sorted(folder.rglob("*.py")):
        *packages, stem = PACKAGE, *path.relative_to(folder).with_suffix("").parts
        modules[".".join([*packages, stem]).removesuffix(".__init__")] = path, ".".join(packages)
    graph = {name: sorted(set(_imports(*where, modules))) for name, where in modules.items()}
    for module, imported in graph.items():
        if (part := _part_of(module)) not in IMPORT_ORDER:
            yield f"{module} has no place in the order"
            continue
        allowed = IMPORT_ORDER[: IMPORT_ORDER.index(part) + 1]
        yield from (f"{module} may not import {m}" for m in imported if _part_of(m) not in allowed)
    yield from _cycles(graph)
