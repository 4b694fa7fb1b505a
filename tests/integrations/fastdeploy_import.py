"""Importing this makes FastDeploy's Python importable from the tree in FASTDEPLOY_SRC.

It changes the process for good: the network is shut off, and FastDeploy's compiled operators and
third-party packages are hollow. Its engine is not imported.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import re
import socket
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import paddle  # noqa: F401  (before the finder, which is for FastDeploy's imports alone)

SOURCE = Path(os.environ["FASTDEPLOY_SRC"], "fastdeploy").resolve()
PLUGIN_GROUP = "fastdeploy.model_register_plugins"
_REAL = {"fastdeploy", "paddle", "paddle_moe_ops", "safetensors"}
_REAL |= {"numpy", "packaging", "tqdm", "typing_extensions", *sys.stdlib_module_names}
_scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def shut_off_network():
    """By default, FastDeploy reports its use to a server."""

    def refuse(*_, **__):
        raise OSError("these tests use no network")

    os.environ.update(DO_NOT_TRACK="1", FD_USAGE_STATS_SERVER="", HF_HUB_OFFLINE="1")
    socket.socket.connect = socket.socket.connect_ex = socket.socket.sendto = refuse
    socket.getaddrinfo = socket.gethostbyname = refuse


def _hollow(name):
    if name.startswith("__"):
        raise AttributeError(name)
    # FastDeploy derives from some of the classes that it imports.
    return HollowType(name, (Hollow,), {}) if name[0].isupper() else MagicMock(name=name)


class HollowType(type):
    def __getattr__(cls, name):
        return _hollow(name.lower())

    def __getitem__(cls, _):
        return cls


class Hollow(metaclass=HollowType):
    def __init__(self, *_, **__):
        pass

    def __init_subclass__(cls, **_):
        pass

    def __getattr__(self, name):
        return _hollow(name.lower())


class HollowPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Even those that are installed, so that the tests take one path on every machine."""

    def __init__(self):
        self.packages = set()

    def find_spec(self, name, path, target=None):
        package = name.partition(".")[0]
        if package not in self.packages:
            if path or package in _REAL:
                return None
            frame = sys._getframe(1)
            while "importlib" in frame.f_code.co_filename:
                frame = frame.f_back
            if not Path(frame.f_code.co_filename).is_relative_to(SOURCE):
                return None
            self.packages.add(package)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        def make(name):
            return vars(module).setdefault(name, _hollow(name))

        module.__getattr__, module.__path__, module.__version__ = make, [os.devnull], "99.0"


def publish_entry_point():
    """As pip would, for a checkout that is not installed."""
    if importlib.metadata.entry_points(group=PLUGIN_GROUP, name="paddle_moe_ops"):
        return
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    entry = re.search(rf'entry-points\."{PLUGIN_GROUP}"\]\n(.*)', project)[1].replace('"', "")
    folder = Path(_scratch.name, "paddle_moe_ops-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: paddle_moe_ops\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[{PLUGIN_GROUP}]\n{entry}\n")
    sys.path.append(_scratch.name)


shut_off_network()
publish_entry_point()
os.environ.update(FD_PLUGINS="paddle_moe_ops", FD_LOG_DIR=_scratch.name)
sys.modules["torch"] = None  # absent, as on a Paddle user's machine
sys.meta_path.insert(0, HollowPackages())
sys.modules["fastdeploy"] = _package = ModuleType("fastdeploy")
_package.__path__ = [str(SOURCE)]
importlib.import_module("fastdeploy.model_executor.ops.gpu").__getattr__ = _hollow
