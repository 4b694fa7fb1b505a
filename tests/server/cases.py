"""FastDeploy's whole server, on the CPU. `./run server-test` starts this.

REFERENCE_PYTHON has PyTorch and transformers, which write the models and check the answers.
"""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from files import edit

from paddle_moe_ops import __version__

HERE = Path(__file__).parent
TREES = [Path(tree).resolve() for tree in os.environ["FASTDEPLOY_SRC"].split(os.pathsep)]
REFERENCE_PYTHON = os.environ["REFERENCE_PYTHON"]
TWO_RANKS = "--tensor-parallel-size", "2"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives a family's folder, which holds bf16, nvfp4, nvfp4-dense and perhaps mxfp4."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        subprocess.run([REFERENCE_PYTHON, HERE / "make_model.py", family, folder], check=True)
        return folder

    return make


@pytest.fixture(params=TREES, ids=lambda tree: tree.name)
def serve(request, tmp_path):
    """Serves a model, requires the answers of `like` or else its own, and returns the logs."""

    def run(model, *flags, like=None, check_flags=()):
        environment = os.environ | {"FASTDEPLOY_SRC": str(request.param)}
        if json.loads((model / "config.json").read_text())["model_type"] == "deepseek_v3":
            environment["FD_ATTENTION_BACKEND"] = "MLA_ATTN"
            flags += ("--no-enable-overlap-schedule",)
        check = [REFERENCE_PYTHON, HERE / "check.py", like or model, *check_flags]
        options = ["--enable-logprob", "--client", shlex.join(map(str, check))]
        command = [sys.executable, HERE / "serve.py", model, *options, *flags]
        subprocess.run(command, env=environment, cwd=tmp_path, timeout=1200, check=True)
        logs = (tmp_path / "log").rglob("*")
        return {log.name: log.read_text(errors="replace") for log in logs if log.is_file()}

    return run


@pytest.mark.parametrize("family", ["qwen3", "glm4", "ernie", "deepseek"])
def test_families(serve, models, family):
    serve(models(family) / "nvfp4-dense")


def test_tensor_parallelism(serve, models):
    serve(models("glm4") / "nvfp4-dense", *TWO_RANKS)


def test_expert_parallelism(serve, models):
    logs = serve(models("qwen3") / "nvfp4", *TWO_RANKS, "--enable-expert-parallel")
    assert "ep_size=2" in logs["workerlog.1"]


@pytest.mark.parametrize(
    ("source", "parallelism"),
    [
        ("mxfp4", "none"),
        ("mxfp4", "tensor"),
        ("mxfp4", "expert"),
        ("nvfp4", "none"),
        ("nvfp4-dense", "tensor"),
        ("nvfp4-dense", "expert"),
    ],
)
def test_gpt_oss(serve, models, monkeypatch, source, parallelism):
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_MXFP4", str(int(source == "mxfp4")))
    flags = {"none": (), "tensor": TWO_RANKS, "expert": (*TWO_RANKS, "--enable-expert-parallel")}
    log = serve(models("gpt_oss") / source, *flags[parallelism])["workerlog.0"]
    assert f"loaded 3 MoE layers and {6 * source.endswith('dense')} linear layers" in log
    assert ("ep_size=2" in log) == (parallelism == "expert")


def test_quantizing_on_load(serve, models):
    folder = models("ernie")
    serve(folder / "bf16", "--quantization", "nvfp4", like=folder / "nvfp4")


def test_routing_weights_that_are_not_normalized(serve, models, tmp_path):
    model = shutil.copytree(models("qwen3") / "nvfp4", tmp_path / "model")
    edit(model / "config.json", norm_topk_prob=False)
    serve(model)


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "TokenizersBackend"])
def test_a_tokenizer_that_transformers_5_saved(serve, models, tmp_path, kind):
    tokenizer_files = shutil.ignore_patterns("tokenizer*", "vocab.json", "merges.txt")
    model = shutil.copytree(models("qwen3") / "nvfp4", tmp_path / "model", ignore=tokenizer_files)
    shutil.copytree(models("qwen3") / kind, model, dirs_exist_ok=True)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    assert (settings["tokenizer_class"], type(settings["extra_special_tokens"])) == (kind, list)
    serve(model)


@pytest.mark.parametrize("source", ["bf16", "nvfp4"])
def test_mix_quant(serve, models, source):
    folder = models("qwen3")
    mix = {"quantization": "mix_quant", "moe_quant_type": "nvfp4"}
    mix |= dict.fromkeys(["dense_quant_type", "kv_cache_quant_type"], "block_wise_fp8")
    flags = "--quantization", json.dumps(mix)
    logs = serve(folder / source, *flags, like=folder / "nvfp4", check_flags=["--fp8"])
    assert "loaded 3 MoE layers and 0 linear layers" in logs["workerlog.0"]
    assert re.search(r"running in cache kv \S*block_wise_fp8", logs["workerlog.0"], re.IGNORECASE)


def test_the_logs_say_what_was_loaded(serve, models):
    logs = serve(models("qwen3") / "nvfp4-dense", *TWO_RANKS)
    for name in ("server.log", "workerlog.0", "workerlog.1"):  # the first is the terminal's
        assert f"paddle_moe_ops {__version__} serves the quantization methods" in logs[name]
    for name in ("workerlog.0", "workerlog.1"):
        assert logs[name].count("loaded 3 MoE layers and 6 linear layers as NVFP4") == 1
