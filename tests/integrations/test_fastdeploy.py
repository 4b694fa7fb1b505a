"""Runs inside_fastdeploy.py in a process of its own, for each FastDeploy that there is.

FASTDEPLOY_SRC names source trees, separated like PATH. Without it, an installed FastDeploy serves.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

HERE = Path(__file__).parent


def find_trees():
    if named := os.environ.get("FASTDEPLOY_SRC"):
        return [Path(tree).resolve() for tree in named.split(os.pathsep)]
    installed = importlib.util.find_spec("fastdeploy")
    return [Path(installed.origin).parents[1]] if installed and installed.origin else []


NONE = pytest.mark.skip(reason="FastDeploy is not installed, and FASTDEPLOY_SRC is not set")
TREES = [pytest.param(t, id=t.name) for t in find_trees()] or [pytest.param(None, marks=NONE)]
pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="FastDeploy needs Paddle 3")


def run(tree, *arguments):
    environment = {"FASTDEPLOY_SRC": str(tree), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("tree", TREES)
def test_inside(device, tree):
    cases = "gpu" if device != "cpu" else "not gpu"
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "-k", cases]
    result = run(tree, "-m", "pytest", HERE / "inside_fastdeploy.py", *options)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("tree", TREES)
def test_a_failed_build_stops_fastdeploy(tree):
    script = """if True:
        import fastdeploy_import
        from paddle_moe_ops import _build
        def fail(): raise OSError("g++ is missing")
        _build.build = fail
        import fastdeploy.model_executor.models
    """
    result = run(tree, "-c", script)
    assert result.returncode != 0
    assert "plugin paddle_moe_ops cannot start: g++ is missing" in result.stdout


@pytest.mark.parametrize("tree", TREES)
def test_the_plugin_is_in_time_for_the_config_that_loads_it(tree, tmp_path):
    """A worker has not imported the models by the time that it makes its ModelConfig."""
    script = f"""if True:
        import fastdeploy_import, json, pathlib, sys, types
        from fastdeploy import config
        from whole_models import whole_model
        folder = pathlib.Path({str(tmp_path)!r})
        whole_model("qwen3_moe_modelopt_i192_split", folder)
        values = json.loads((folder / "config.json").read_text())
        config.PretrainedConfig.get_config_dict = lambda _: (values, None)
        assert "paddle_moe_ops.fastdeploy_plugin" not in sys.modules
        print(config.ModelConfig(dict(model=str(folder))).quantization_config)
    """
    result = run(tree, "-c", script)
    assert "'quant_algo': 'NVFP4'" in result.stdout
    in_fastdeploys_format = r"\[line:\d+\] .* serves the quantization methods modelopt_fp4, nvfp4"
    assert len(re.findall(in_fastdeploys_format, result.stdout)) == 1
