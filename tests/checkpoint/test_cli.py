import cProfile
import importlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from files import CHECKPOINTS, INDEX, altered, copy_of, edit, expected_of, reshard

from paddle_moe_ops import _build
from paddle_moe_ops._build import compiler
from paddle_moe_ops.checkpoint import CheckpointError, moe_config
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
GLM = "glm4_moe_lite_modelopt"


@pytest.fixture
def command(capsys):
    """Runs one, and returns its exit status and all that it printed."""

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    handlers = {request: signal.getsignal(request) for request in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for request, handler in handlers.items():
        signal.signal(request, handler or signal.SIG_DFL)


def without_paddle(*arguments):
    code = (
        "import sys; sys.modules['paddle'] = None; from paddle_moe_ops.cli import main; "
        "sys.exit(main())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-c", code, *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=environment, timeout=300)


@pytest.mark.parametrize("name", ["quantize", "inspect", "doctor", "build"])
def test_help(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: python -m paddle_moe_ops {name}" in capsys.readouterr().out


def test_quantize_then_inspect(command, tmp_path):
    status, text = command("quantize", CHECKPOINTS / "granitemoe_bf16", tmp_path)
    assert status == 0
    # 5 experts of three 96 x 32 matrices, at 16 and at 4.5 bits.
    assert "90.0 KiB    25.4 KiB" in text
    status, text = command("inspect", tmp_path)
    assert status == 0
    assert "ModelOpt W4A16_NVFP4" in text
    assert "25.3 KiB of NVFP4 experts" in text


def test_quantize_reports_an_error_in_a_line(command, tmp_path):
    source = CHECKPOINTS / "qwen3_moe_ct"
    assert command("quantize", source, tmp_path) == (1, f"error: {source} is quantized already\n")
    status, text = command("quantize", source, tmp_path, "--device", "abacus")
    assert (status, text[:23]) == (1, "error: --device abacus:")


def test_quantize_logs_warnings_but_no_requests(command, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)  # as importing Paddle does
    monkeypatch.setattr(os, "fsync", lambda _: logging.getLogger("httpx").info("HTTP Request"))
    ((folder := copy_of("mixtral_bf16", tmp_path)) / "pytorch_model.bin").touch()
    assert command("quantize", folder, tmp_path / "out")[0] == 0
    assert "pytorch_model.bin" in caplog.text
    assert "HTTP Request" not in caplog.text


def test_quantize_cleans_up_when_it_is_terminated(command, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert command("quantize", CHECKPOINTS / "mixtral_bf16", tmp_path / "out")[0] == 130
    assert not list(tmp_path.iterdir())


def test_quantize_names_what_a_killed_run_left(command, tmp_path):
    (leftover := tmp_path / ".incomplete").mkdir()
    (leftover / "model.safetensors").write_text("half a shard")
    status, text = command("quantize", CHECKPOINTS / "mixtral_bf16", tmp_path)
    assert status == 1
    assert f"{leftover} is left from a run that was killed" in text
    assert "delete it and try again" in text
    assert (leftover / "model.safetensors").exists()
    assert "quantize is still running, or was killed" in command("inspect", tmp_path)[1]
    (leftover / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert (
        "files that it moved up" in command("quantize", CHECKPOINTS / "mixtral_bf16", tmp_path)[1]
    )


def test_paths_from_home_that_no_shell_expanded(command, tmp_path, monkeypatch):
    source = copy_of("mixtral_bf16", tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    assert command("quantize", f"~/{source.name}", "~/out")[0] == 0
    assert (tmp_path / "out/expected.npz").is_file()
    assert command("inspect", "~/out")[0] == 0


@pytest.mark.parametrize("place", ["tensor", "shard", "setting", "other file"])
def test_terminal_escapes_are_printed_as_text(command, tmp_path, caplog, place):
    raw, shown = "\x1b[2j\x9b\u202e\nproblems: none", r"\x1b[2j\x9b\u202e\nproblems: none"
    folder = copy_of("mixtral_bf16", tmp_path)
    if place == "tensor":
        with altered(folder) as tensors:
            tensors[f"model.layers.0.block_sparse_moe.{raw}"] = np.ones(1, "f")
    elif place == "shard":
        reshard(folder, 2)
        files = json.loads((folder / INDEX).read_text())["weight_map"]
        edit(folder / INDEX, weight_map=dict.fromkeys(files, raw))
    elif place == "setting":
        edit(folder / "config.json", quantization_config={"quant_method": raw})
    else:
        (folder / f"{raw}.bin").touch()
    text = command("inspect", folder)[1] + command("quantize", folder, tmp_path / "out")[1]
    text += "".join(caplog.messages)
    assert shown in text
    assert not set(text) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize(
    ("name", "action"), [("mixtral_modelopt", "inspect"), ("mixtral_bf16", "quantize")]
)
def test_the_work_is_linear_in_the_layers(command, tmp_path, monkeypatch, name, action):
    """Counts calls and parsed bytes, which unlike time do not vary with the machine's load."""
    parsed, loads = [], json.loads
    monkeypatch.setattr(
        json, "loads", lambda text, **k: parsed.append(len(text)) or loads(text, **k)
    )

    def work(layers):
        with altered(folder := copy_of(name, tmp_path / str(layers))) as tensors:
            first = dict(tensors)
            for layer in range(layers):
                tensors |= {n.replace(".0.", f".{layer}.", 1): t for n, t in first.items()}
        if action == "inspect":
            modules = {n[:-7]: {"quant_algo": "NVFP4"} for n in tensors if n.endswith(".weight")}
            settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}
            edit(folder / "hf_quant_config.json", quantization=settings)
        parsed.clear()
        with cProfile.Profile() as profile:
            assert command(action, folder, *[folder / "out"] * (action == "quantize"))[0] == 0
        return np.array([sum(entry.callcount for entry in profile.getstats()), sum(parsed)])

    work(1)  # imports
    one, two, three = map(work, (10, 20, 30))
    np.testing.assert_allclose(three - two, two - one, rtol=0.02)


def resized(name, parent, experts=None, shared=None, **settings):
    """The first expert again and again. `shared` is the number of shared ones, and their type."""
    with altered(folder := copy_of(name, parent)) as tensors:
        for key, array in list(tensors.items()):
            if experts and ".experts.0." in key:
                tensors |= {key.replace("experts.0", f"experts.{e}"): array for e in range(experts)}
            elif experts and ".gate." in key:
                tensors[key] = np.resize(array, (experts, *array.shape[1:]))
            elif shared and ".shared_experts." in key:
                count, kind = shared
                if array.ndim == 2:
                    tensors[key] = np.tile(array, (1, count) if "down" in key else (count, 1))
                if kind == "float" and (old := tensors.pop(key)).dtype == np.uint8:
                    tensors[key] = np.full((len(old), 2 * old.shape[1]), 0.01, "f")
    settings |= {"n_routed_experts": experts} if experts else {}
    settings |= {"n_shared_experts": shared[0]} if shared else {}
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "refusal"),
    [
        (GLM, {"experts": 64, "num_experts_per_tok": 32}, None),
        (GLM, {"experts": 64, "num_experts_per_tok": 33}, "per token is 33"),
        (GLM, {"experts": 128, "n_group": 32, "topk_group": 4}, None),
        (GLM, {"experts": 128, "n_group": 64, "topk_group": 4}, "n_group is 64"),
        (GLM, {"experts": 1024}, None),
        (GLM, {"experts": 1040}, "routed experts is 1040"),
        (GLM, {"shared": (32, "nvfp4")}, None),
        (GLM, {"shared": (33, "nvfp4")}, "shared experts is 33"),
        (GLM, {"shared": (33, "float")}, None),
        (GLM, {"swiglu_limit": 2.0**-126}, None),
        (GLM, {"swiglu_limit": 1e-60}, "swiglu_limit is 1e-60"),
        ("gemma4_modelopt", {"rms_norm_eps": 0}, "rms_norm_eps = 0"),
        ("deepseek_v2_modelopt", {"experts": 64, "num_experts_per_tok": 17}, "top 16 of 512"),
    ],
)
def test_inspect_and_the_layer_agree_at_the_limits(command, tmp_path, name, settings, refusal):
    folder = resized(name, tmp_path, **settings)
    status, text = command("inspect", folder)
    assert (status, (refusal or "problems: none") in text) == (bool(refusal), True)
    layer, expected = expected_of(name)
    if refusal:
        with pytest.raises(CheckpointError, match=refusal):
            NVFP4MoE.from_pretrained(folder, layer)
    else:
        out = NVFP4MoE.from_pretrained(folder, layer)(paddle.to_tensor(expected["x"]))
        assert np.isfinite(out.numpy()).all()


def test_inspect_knows_the_limits_without_paddle(tmp_path):
    done = without_paddle("inspect", resized(GLM, tmp_path, 64, num_experts_per_tok=40))
    assert (done.returncode, "is 40, past the limit of 32" in done.stdout) == (1, True)


@pytest.mark.parametrize("name", ["Experts", "SharedExperts", "TopK", "ExpertGroups", "Width"])
def test_the_limits_are_the_kernels(name):
    header = (compiler.CSRC / "common/limits.h").read_text()
    number, shift = re.search(rf"kMax{name} = (\d+)(?: << (\d+))?;", header).groups("0")
    ours = getattr(moe_config, "MAX" + re.sub("(?=[A-Z])", "_", name).upper())
    assert ours == int(number) << int(shift)


def test_inspect_describes_and_needs_no_paddle():
    done = without_paddle("inspect", CHECKPOINTS / "glm4_moe_modelopt")
    assert done.returncode == 0
    for line in (
        "family:   glm4_moe",
        "layers:   1",
        "experts:  8 routed and 2 shared, H = 96, I = 32, silu",
        "routing:  top 3 by sigmoid, in 2 of 4 groups, with a correction bias, renormalized, "
        "times 1.8",
        "problems: none",
    ):
        assert line in done.stdout.splitlines()


def test_inspect_says_how_a_hash_layer_routes(command):
    status, text = command("inspect", CHECKPOINTS.parent / "hash_layer")
    assert (status, "routing:  3 by the token's id, weighed by sqrtsoftplus," in text) == (0, True)


def test_inspect_given_a_file_asks_for_its_folder(command):
    status, text = command("inspect", CHECKPOINTS / "mixtral_modelopt/config.json")
    assert (status, "is a file: give the folder" in text) == (1, True)


def test_inspect_as_json(command, tmp_path):
    status, text = command("inspect", "--json", folder := copy_of("mixtral_modelopt", tmp_path))
    report = json.loads(text)
    assert (status, report["family"], report["layers"], report["problems"]) == (
        0,
        "mixtral",
        [0],
        [],
    )
    # 8 experts of three 96 x 32 matrices at 4.5 bits, and a router in bfloat16.
    assert report["memory_bytes"] == {"NVFP4 experts": 41472, "routers and biases": 1536}
    assert report["w4a4"] == {"activation_scales": 16, "unusable": 0, "problem": None}
    with altered(folder) as tensors:
        tensors["model.layers.0.block_sparse_moe.\x9b"] = np.ones(1, "f")
    status, text = command("inspect", "--json", folder)
    assert (status, text.isascii(), len(json.loads(text)["problems"])) == (1, True, 1)


def test_inspect_lists_every_damaged_layer_and_shard(command, tmp_path):
    folder = copy_of("qwen3_moe_modelopt", tmp_path)
    shards = sorted(folder.glob("*.safetensors"))
    shards[0].unlink()
    shards[-1].write_bytes(shards[-1].read_bytes()[:-1])
    status, text = command("inspect", folder)
    assert status == 1
    assert text.count(f"{shards[0].name} is missing") == 1
    assert f"{shards[-1].name} is truncated" in text


def test_inspect_finds_nan_in_floats(command, tmp_path):
    with altered(folder := copy_of("granitemoe_bf16", tmp_path)) as tensors:
        tensors["model.layers.0.block_sparse_moe.output_linear.weight"][4, 1, 2] = np.nan
    status, text = command("inspect", folder)
    assert (status, "output_linear.weight holds NaN" in text) == (1, True)


def test_inspect_counts_bad_activation_scales(command, tmp_path):
    with altered(folder := copy_of("mixtral_modelopt", tmp_path)) as tensors:
        expert = "model.layers.0.block_sparse_moe.experts.2"
        tensors[f"{expert}.w2.input_scale"] = np.float32("inf")
        del tensors[f"{expert}.w3.input_scale"]
    status, text = command("inspect", folder)
    assert (status, "2 of 16 activation scales are missing or unusable" in text) == (0, True)
    assert "no activation scales" in command("inspect", CHECKPOINTS / "deepseek_v3_ct")[1]


def test_inspect_counts_what_was_left_in_floats(command, tmp_path):
    status, text = command("inspect", CHECKPOINTS / "qwen3_5_moe_modelopt")
    assert status == 0
    assert "27.0 KiB of unquantized experts" in text
    assert command("inspect", tmp_path / "absent") == (
        1,
        f"error: {tmp_path}/absent is not a folder\n",
    )


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Stands in for it, with the given answer."""

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def test_doctor_on_a_sound_install(command, nvidia_smi):
    nvidia_smi("")
    status, text = command("doctor")
    assert status == 0
    assert "cpu:      a small MoE ran" in text


def test_doctor_on_another_gpu(command, nvidia_smi):
    nvidia_smi("Tesla T4, 7.5, 580.65.06\\n")
    status, text = command("doctor")
    assert status == 1
    assert "Tesla T4, compute capability 7.5" in text
    assert "need compute capability 8.0 or later" in text


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="needs Paddle's CPU build")
def test_doctor_on_a_gpu_that_paddle_cannot_use(command, nvidia_smi):
    nvidia_smi("NVIDIA H200, 9.0, 580.65.06\\n")
    status, text = command("doctor")
    assert (status, "replace it with paddlepaddle-gpu" in text) == (1, True)


def test_doctor_on_a_driver_older_than_the_kernels(command, nvidia_smi, monkeypatch):
    nvidia_smi("NVIDIA H200, 9.0, 550.54.15\\n")
    importlib.import_module("paddle_moe_ops._native")  # with the real libraries
    kernels = Path("libpaddle_moe_kernels-cuda-13.0-0-0.so")
    monkeypatch.setattr(_build, "build", lambda: _build.Built(kernels, Path("binding.so"), True))
    monkeypatch.setattr(_build.driver, "newest_cuda", lambda: (12, 4))
    status, text = command("doctor")
    assert (status, "too old for kernels from CUDA 13.0: update the driver" in text) == (1, True)


def test_doctor_without_paddle():
    done = without_paddle("doctor")
    assert (done.returncode, "Paddle is not installed: install" in done.stdout) == (1, True)
