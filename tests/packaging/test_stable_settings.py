"""Release 0.1.0's environment variables and FastDeploy options still mean what they meant."""

import importlib
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest
from operators import Problem, moe

from paddle_moe_ops._build import architectures
from paddle_moe_ops.quantization import NVFP4Config

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
MMA_SYNC_ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]
RUN_AN_MOE = """if True:
    import paddle, operators, tensors
    paddle.set_device(tensors.GPU)
    case = operators.moe(operators.Problem((5, 0, 9)))
    case.check(case.run(*case.tensors()))
"""
# Prints the most threads that its parent had at once, besides those at the start.
COUNT_THREADS = """if True:
    import os, select, sys
    tasks = f"/proc/{os.getppid()}/task"
    before, most = set(os.listdir(tasks)), 0
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        most = max(most, len(set(os.listdir(tasks)) - before))
    print(most)
"""


def python(*arguments, **variables):
    """Its exit status, and all that it printed. A variable that is None is unset."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    process = subprocess.run(
        [sys.executable, *arguments],
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return process.returncode, process.stdout + process.stderr


@pytest.fixture
def nvcc(tmp_path):
    """One that can only describe itself."""
    path = tmp_path / "cuda/bin/nvcc"
    path.parent.mkdir(parents=True)
    path.write_text("#!/bin/sh\necho release 13.0, sm_80 sm_86 sm_89 sm_90 sm_100 sm_120\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("variable", "inside"),
    [
        ("PADDLE_MOE_OPS_CACHE", ""),
        ("XDG_CACHE_HOME", "paddle_moe_ops"),
        ("HOME", ".cache/paddle_moe_ops"),
    ],
)
def test_where_the_cache_is(tmp_path, variable, inside):
    """No folder can be made inside a file, and the error says which one was tried."""
    (file := tmp_path.resolve() / "file").touch()
    variables = {"PADDLE_MOE_OPS_CACHE": None, "XDG_CACHE_HOME": None, variable: file / "caches"}
    status, text = python("-m", "paddle_moe_ops", "build", **variables)
    assert status == 1
    assert f"{file / 'caches' / inside} " in text


def test_the_choice_of_compilers(tmp_path, nvcc):
    variables = {"CUDA_HOME": nvcc.parents[1], "CXX": "absent++", "PADDLE_MOE_OPS_CACHE": tmp_path}
    status, text = python("-m", "paddle_moe_ops", "doctor", **variables)
    assert status == 1
    assert str(nvcc) in text
    assert "'absent++' was not found" in text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("80,90", [80, 90]),
        ("8.6; sm_90a 120", [86, 90, 120]),
        (" ALL ", [80, 86, 89, 90, 100, 120]),
    ],
)
def test_the_architectures_to_compile_for(monkeypatch, nvcc, value, expected):
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", value)
    assert architectures.choose(str(nvcc)) == expected


def test_the_number_of_cpu_threads(cpu, monkeypatch):
    case = moe(Problem((256,) * 8, hidden=512, width=512))
    inputs = case.tensors()

    def threads_started(setting):
        monkeypatch.setenv("PADDLE_MOE_OPS_NUM_THREADS", setting)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", COUNT_THREADS], **pipes) as counter:
            counter.stdout.readline()
            case.run(*inputs)
            return int(counter.communicate()[0])

    assert threads_started("1") == 0
    assert threads_started("4") > 0


@pytest.mark.parametrize(("old", "new"), [("narrow", "decode"), ("wide", "prefill")])
def test_the_old_names_of_the_kernels(gpu, monkeypatch, old, new):
    # Long sums, so that the order in which a kernel adds shows in the bits.
    case, results = moe(Problem((5, 0, 9), hidden=4096, width=1024, dtype="float16")), []
    for name in (old, new):
        monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", name)
        results.append(case.run(*case.tensors()))
    case.check(results[0])
    case.assert_same_bits(*results)


def test_forcing_an_architecture(gpu):
    """In processes of their own, as it is read once."""
    status, text = python("-c", RUN_AN_MOE, PADDLE_MOE_OPS_FORCE_ARCH="sm_86")
    assert status == 0, text
    status, text = python("-c", RUN_AN_MOE, PADDLE_MOE_OPS_FORCE_ARCH="sm_75")
    assert status == 1
    allowed = text.partition("PADDLE_MOE_OPS_FORCE_ARCH must be one of ")[2].split(", ")
    assert set(MMA_SYNC_ARCHITECTURES) <= set(allowed), text


def test_the_name_for_fd_plugins():
    target = "paddle_moe_ops.fastdeploy_plugin:register"
    group = "fastdeploy.model_register_plugins"
    if PROJECT.exists():
        assert f'."{group}"]\npaddle_moe_ops = "{target}"\n' in PROJECT.read_text()
    else:
        assert entry_points(group=group)["paddle_moe_ops"].value == target
    module, function = target.split(":")
    assert callable(getattr(importlib.import_module(module), function))


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        ({"quantization": "nvfp4"}, "nvfp4", ["experts"]),
        ({"quantization": "nvfp4", "quantize_dense": True}, "nvfp4", ["experts", "o", "down"]),
        ({"quantization": "nvfp4", "ignore": ["model.layers.0.*"]}, "nvfp4", []),
        (
            {"quantization": "nvfp4", "quantize_dense": True, "ignore": ["re:.*self_attn"]},
            "nvfp4",
            ["experts", "down"],
        ),
        ({"quant_algo": "NVFP4"}, "modelopt_fp4", ["experts", "o", "down"]),
        *(
            ({"quant_algo": "W4A16_NVFP4", key: ["*.o_proj"]}, "modelopt_fp4", ["experts", "down"])
            for key in ("ignore", "exclude_modules", "modules_to_not_convert")
        ),
    ],
)
def test_the_options_of_quantization(options, name, expected):
    """`expected` are the layers that get one of our methods."""

    def linear(module):
        return SimpleNamespace(weight_shape=[32, 32], prefix=f"model.layers.0.{module}")

    keys = {"down_proj_expert_weight_key": "model.layers.0.mlp.experts.{}.down_proj.weight"}
    layers = {
        "experts": SimpleNamespace(moe_intermediate_size=32, num_experts=2, weight_key_map=keys),
        "o": linear("self_attn.o_proj"),
        "down": linear("mlp.shared_experts.down_proj"),
        "router": linear("mlp.gate"),
    }
    config = NVFP4Config.from_config(options)
    assert config.name() == name
    assert [key for key, layer in layers.items() if config.get_quant_method(layer)] == expected
