"""The console script, and what `doctor` says of FastDeploy."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from paddle_moe_ops import __version__, _build
from paddle_moe_ops.cli import main

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
TREES = [tree for tree in os.environ.get("FASTDEPLOY_SRC", "").split(os.pathsep) if tree]
# What the plugin wraps, with the first arguments of FastDeploy 2.6.
FASTDEPLOY = {
    "__init__.py": "raise SystemExit('FastDeploy was imported')",
    "config.py": "class ModelConfig:\n def read_model_config(self): ...",
    "model_executor/load_weight_utils.py": "def get_weight_iterator(model_path): ...",
    "model_executor/layers/rotary_embedding.py": "def get_rope_impl(rotary_dim): ...",
    "model_executor/utils.py": (
        "def is_pre_sliced_weight(model_path): ...\n"
        "def rename_offline_ckpt_suffix_to_fd_suffix(fd_config, suffix): ...\n"
        "def process_final_after_loading(model, fd_config): ..."
    ),
    "model_executor/layers/quantization/__init__.py": (
        "def get_quantization_config(quantization): ..."
    ),
    "model_executor/layers/quantization/mix_quant.py": (
        "class MixQuantConfig:\n def __init__(self): ...\n def get_quant_method(self, layer): ..."
    ),
}
ENTRY_POINT = (
    "[fastdeploy.model_register_plugins]\n"
    "paddle_moe_ops = paddle_moe_ops.fastdeploy_plugin:register"
)


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(arguments))
    return capsys.readouterr().out


def test_the_version(capsys):
    assert printed(capsys, "--version") == f"paddle-moe-ops {__version__}\n"


@pytest.mark.parametrize(
    ("program", "shown"),
    [("/bin/paddle-moe-ops", "paddle-moe-ops"), ("/a/__main__.py", "python -m paddle_moe_ops")],
)
def test_the_usage_names_the_program_as_it_was_called(capsys, monkeypatch, program, shown):
    monkeypatch.setattr(sys, "argv", [program])
    assert printed(capsys, "doctor", "--help").startswith(f"usage: {shown} doctor")


def test_the_script_is_declared():
    if PYPROJECT.exists():
        target = re.search(r'\.scripts\]\npaddle-moe-ops = "(.*)"', PYPROJECT.read_text())[1]
        script = importlib.metadata.EntryPoint("paddle-moe-ops", target, "console_scripts")
    else:
        (script,) = importlib.metadata.entry_points(group="console_scripts", name="paddle-moe-ops")
    assert script.load() is main


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site-packages with a stand-in for FastDeploy, and this package's entry point."""
    write(tmp_path / "fastdeploy", FASTDEPLOY)
    metadata = {
        "fastdeploy_gpu-2.6.1.dist-info/METADATA": "Name: fastdeploy-gpu\nVersion: 2.6.1",
        "paddle_moe_ops-0.dist-info/METADATA": "Name: paddle_moe_ops\nVersion: 0",
        "paddle_moe_ops-0.dist-info/entry_points.txt": ENTRY_POINT,
    }
    write(tmp_path, metadata)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def doctor(cpu, capsys, monkeypatch):
    monkeypatch.setattr("paddle_moe_ops.cli.doctor._find_gpus", list)

    def run(plugins):
        monkeypatch.setenv("FD_PLUGINS", plugins)
        status = main(["doctor"])
        assert "fastdeploy" not in sys.modules
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("plugins", "verdict"),
    [
        ("other,paddle_moe_ops", "would load\n"),
        ("", "would load with FD_PLUGINS=paddle_moe_ops, but not without"),
        ("other, paddle_moe_ops", "would load with FD_PLUGINS="),
    ],
)
def test_a_fastdeploy_that_fits(site, doctor, plugins, verdict):
    status, text = doctor(plugins)
    assert status == 0
    assert f"FastDeploy: 2.6.1, at {site / 'fastdeploy'}\nplugin:   {verdict}" in text


@pytest.mark.parametrize("tree", TREES)
def test_a_real_fastdeploy(site, doctor, monkeypatch, tree):
    monkeypatch.syspath_prepend(Path(tree).resolve())
    status, text = doctor("paddle_moe_ops")
    assert status == 0
    assert f"at {Path(tree, 'fastdeploy').resolve()}\nplugin:   would load\n" in text


@pytest.mark.parametrize(
    "source",
    ["", "class ModelConfig: ...", "class ModelConfig:\n def read_model_config(cls): ...", "def"],
)
def test_a_fastdeploy_that_has_changed(site, doctor, source):
    write(site, {"fastdeploy/config.py": source})
    status, text = doctor("paddle_moe_ops")
    assert status == 1
    assert "would not load: it needs fastdeploy.config.ModelConfig.read_model_config(self)," in text
    assert doctor("")[0] == 0


def test_a_package_that_is_not_installed(site, doctor):
    (site / "paddle_moe_ops-0.dist-info/entry_points.txt").unlink()  # it hides an installed one
    status, text = doctor("paddle_moe_ops")
    assert status == 1
    assert "would not load: FastDeploy finds it by its entry point" in text


def test_a_failed_build_leaves_the_plugin_unchecked(site, doctor, monkeypatch):
    def fail():
        raise ImportError("g++ is missing")

    monkeypatch.setattr(_build, "build", fail)
    status, text = doctor("paddle_moe_ops")
    assert status == 1
    assert "plugin:   not checked" in text


@pytest.mark.skipif(importlib.util.find_spec("fastdeploy") is not None, reason="it is installed")
def test_no_fastdeploy(doctor):
    status, text = doctor("")
    assert (status, "FastDeploy: not installed" in text) == (0, True)
    status, text = doctor("paddle_moe_ops")
    assert (status, "this Python has no FastDeploy" in text) == (1, True)
