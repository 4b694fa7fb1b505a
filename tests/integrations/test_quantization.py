"""The quantization methods without FastDeploy. test_fastdeploy.py has them inside it."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import reference
import reference_w4a8
from files import CHECKPOINTS, WEIGHTS, write_tensors
from invariance import every_call_asks
from launcher import launch
from plain_layers import fill, layer_with, loaded_moe, unloaded_moe
from tensors import HALF_TYPES, assert_close, captured, floats, overwrite, rounded, tensor
from whole_models import FP8

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import CheckpointIndex, find_shards
from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.quantization import NVFP4Config

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's float8")
E, H, I, K = 8, 80, 48, 3  # noqa: E741
NOAUX = {"topk_method": "noaux_tc", "renormalize": True, "routed_scaling_factor": 2.5}


def problem(tokens=11):
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(tokens, H)), "bfloat16")
    router = rng.normal(scale=0.2, size=(E, H)).astype("f")
    weight = tensor(router)
    return (
        x,
        x @ router.T,
        lambda x: F.router_logits(x, weight),
        reference.random_experts(rng, E, H, I),
    )


def softmax_routing(logits, bias=0):
    ids, scores = reference.route(logits, K, "softmax", bias, 1, 1)
    return ids, scores / scores.sum(1, keepdims=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_softmax_routing_is_always_normalized_and_never_scaled(device, dtype):
    x, logits, gate, experts = problem()
    layer, method = loaded_moe(experts, top_k=K, renormalize=False, routed_scaling_factor=3.0)
    bias = np.linspace(0, 0.3, E, dtype="f")[None]
    layer.gate_correction_bias = tensor(bias)
    expected = reference.moe(x, experts, *softmax_routing(logits, bias))
    assert_close(method.apply(layer, tensor(x, dtype), gate), expected, dtype)
    assert method.apply(layer, tensor(x[:0], dtype), gate).shape == [0, H]


@pytest.mark.parametrize(("n_group", "topk_group", "renormalize"), [(4, 2, True), (-1, -1, False)])
def test_noaux_tc_routing(device, n_group, topk_group, renormalize):
    x, logits, gate, experts = problem()
    bias, seen = np.linspace(-0.2, 0.2, E, dtype="f")[None], []
    groups = {"n_group": n_group, "topk_group": topk_group, "renormalize": renormalize}
    layer, method = loaded_moe(
        experts, top_k=K, gate_correction_bias=tensor(bias), **NOAUX | groups
    )
    out = method.apply(layer, tensor(x, "bfloat16"), gate, lambda topk_ids: seen.append(topk_ids))
    ids, scores = reference.route(logits, K, "sigmoid", bias, max(n_group, 1), max(topk_group, 1))
    weights = 2.5 * scores / (scores.sum(1, keepdims=True) if renormalize else 1)
    assert_close(out, reference.moe(x, experts, ids, weights), "bfloat16")
    np.testing.assert_array_equal(seen[0].numpy(), ids)


def test_latent_projections_and_learnt_scales(cpu):
    _, logits, _, experts = problem()
    rng = np.random.default_rng(1)
    wide, before, after = (rng.normal(size=s).astype("f") for s in [(11, 7), (7, H), (H, 7)])
    scale = rng.uniform(0.5, 2, E).astype("f")
    layer, method = loaded_moe(
        experts, top_k=K, routed_scaling_factor_learnable=True, per_expert_scale=tensor(scale)
    )

    def gate(x):
        np.testing.assert_array_equal(x.numpy(), wide)
        return tensor(logits)

    projections = (lambda x: x @ tensor(before)), (lambda x: x @ tensor(after))
    out = method.apply(layer, tensor(wide), gate, None, None, *projections)
    ids, weights = softmax_routing(logits)
    expected = reference.moe(wide @ before, experts, ids, weights * scale[ids]) @ after
    assert_close(out, expected, "float32")


def test_redundant_experts_are_chosen_by_the_runner(cpu):
    x, logits, gate, experts = problem()
    ids, weights = softmax_routing(-logits)
    layer, method = loaded_moe(experts, top_k=K, redundant_table_manger=object())
    method.ep_decoder_runner = SimpleNamespace(
        moe_select=lambda *_: (tensor(ids), tensor(weights.astype("f")))
    )
    expected = reference.moe(x, experts, ids, weights)
    assert_close(method.apply(layer, tensor(x), gate), expected, "float32")


def test_linear(device):
    rng = np.random.default_rng(0)
    weight, bias = reference.random_weight(rng, I, H), rounded(rng.normal(size=I), "bfloat16")
    layer = layer_with(weight_shape=[H, I], with_bias=True, bias=tensor(bias, "bfloat16"))
    method = NVFP4Config().get_quant_method(layer)
    method.create_weights(layer)
    fill(layer, "", weight.codes, weight.scales, weight.global_scale[None])
    raw = layer.weight
    for _ in range(2):
        method.process_weights_after_loading(layer)
    assert not raw._is_initialized()
    x = rounded(rng.normal(size=(2, 3, H)), "bfloat16")
    assert_close(
        method.apply(layer, tensor(x, "bfloat16")), x @ weight.decode().T + bias, "bfloat16"
    )


@pytest.mark.parametrize("value", ["0", "1"])
def test_deterministic_mode(cpu, monkeypatch, value):
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", value)
    x, logits, _, experts = problem()
    layer, method = loaded_moe(experts, top_k=K)
    with every_call_asks(value == "1"):
        out = method.apply(layer, tensor(x), lambda _: tensor(logits))
    assert_close(out, reference.moe(x, experts, *softmax_routing(logits)), "float32")


def test_w4a8_by_a_setting(widest, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_PRECISION", "w4a8")
    x, logits, gate, experts = problem(40)
    layer, method = loaded_moe(experts, top_k=K)
    expected = reference_w4a8.moe(x, experts, *softmax_routing(logits), dtype=widest)
    out = method.apply(layer, tensor(x, widest), gate)
    reference_w4a8.assert_rounds_alike(out, expected, widest)

    weight = reference.random_weight(np.random.default_rng(0), I, H)
    layer = layer_with(weight_shape=[H, I])
    method = NVFP4Config().get_quant_method(layer)
    method.create_weights(layer)
    fill(layer, "", weight.codes, weight.scales, weight.global_scale[None])
    method.process_weights_after_loading(layer)
    out = method.apply(layer, tensor(x, widest))
    reference_w4a8.assert_same_product(out, reference_w4a8.linear(x, weight), widest)


def test_the_option_for_the_precision_overrides_the_setting(monkeypatch):
    flag = {"quantization": "nvfp4"}
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_PRECISION", "W4A8")
    assert NVFP4Config.from_config(flag | {"precision": "w4a16"}).precision == "w4a16"
    with pytest.raises(ValueError, match=r"SERVE_PRECISION must be 'w4a16' or 'w4a8' .* 'W4A8'"):
        NVFP4Config.from_config(flag)
    with pytest.raises(ValueError, match=r"^precision must be 'w4a16' or 'w4a8' .* 'w4a4'"):
        NVFP4Config.from_config(flag | {"precision": "w4a4"})


def test_graph(gpu):
    x, logits, gate, experts = problem()
    bias = np.linspace(-0.2, 0.2, E, dtype="f")[None]
    attributes = NOAUX | {"n_group": 4, "topk_group": 2, "gate_correction_bias": tensor(bias)}
    layer, method = loaded_moe(experts, top_k=K, **attributes)
    source = tensor(np.zeros_like(x), "bfloat16")
    with captured(lambda: method.apply(layer, source, gate)) as replay:
        overwrite(source, tensor(x, "bfloat16"))
        ids, scores = reference.route(logits, K, "sigmoid", bias, 4, 2)
        expected = reference.moe(x, experts, ids, 2.5 * scores / scores.sum(1, keepdims=True))
        assert_close(replay(), expected, "bfloat16")


def test_static_graph(cpu):
    x, logits, _, experts = problem()
    layer, method = loaded_moe(experts, top_k=K)

    @paddle.jit.to_static(full_graph=True, backend=None)
    def traced(x, logits):
        return method.apply(layer, x, lambda _: logits)

    expected = reference.moe(x, experts, *softmax_routing(logits))
    assert_close(traced(tensor(x), tensor(logits)), expected, "float32")


def test_expert_parallel_on_each_transport(tmp_path):
    """Paddle's collectives, and then peer memory, which the CPU must refuse."""
    launch(Path(__file__).with_name("ranks_quantization.py"), 2, tmp_path)


@pytest.mark.parametrize("value", ["collectives", "PEER_MEMORY", "1"])
def test_an_unknown_transport_is_refused(cpu, monkeypatch, value):
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_EP_TRANSPORT", value)
    message = f"SERVE_EP_TRANSPORT must be 'deep_ep' or 'peer_memory', but is '{value}'"
    with pytest.raises(ValueError, match=message):
        unloaded_moe(E, H, I)


def test_peer_memory_needs_an_ep_group_too(cpu, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_EP_TRANSPORT", "peer_memory")
    with pytest.raises(ValueError, match="needs an ep_group"):
        unloaded_moe(E, H, I, ep_size=2)


@pytest.mark.parametrize("flags", [[], ["--on-load"]], ids=["checkpoint", "on-load"])
def test_the_allocator_holds_little_more_than_the_packs(gpu, flags):
    command = [sys.executable, Path(__file__).with_name("measure_allocator.py"), gpu, *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    sizes = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert 1 <= sizes["held_bytes"] / sizes["packed_bytes"] <= 1.01


def test_misuse_is_named(cpu):
    layer, method = unloaded_moe(E, H, I, top_k=K)
    with pytest.raises(RuntimeError, match="needs process_weights_after_loading"):
        method.apply(layer, None, None)
    with pytest.raises(CheckpointError, match=r"up_gate_proj_weight of Layer .* not set"):
        method.process_weights_after_loading(layer)
    with pytest.raises(NotImplementedError, match="--load-choices default_v1"):
        method.process_prequanted_weights(layer, {}, False)
    with pytest.raises(RuntimeError, match="needs init_ep"):
        method.apply_ep_decode(layer, None, None)
    with pytest.raises(ValueError, match="needs an ep_group"):
        unloaded_moe(E, H, I, ep_size=2)
    with pytest.raises(ValueError, match="moe_intermediate_size 24 on this rank"):
        unloaded_moe(E, H, 24)
    with pytest.raises(ValueError, match="but got the activation 'swigluoai'"):
        unloaded_moe(E, H, I, activation="swigluoai")
    with pytest.raises(ValueError, match="but got biases"):
        unloaded_moe(E, H, I, with_bias=True)


@pytest.mark.parametrize(
    ("section", "settings", "message"),
    [
        ("load_config", {"dynamic_load_weight": True}, "--dynamic-load-weight"),
        ("load_config", {"load_choices": "dummy"}, "--load-choices dummy"),
        ("graph_opt_config", {"graph_opt_level": 1}, "graph_opt_level above 0"),
    ],
)
def test_settings_that_are_refused(cpu, section, settings, message):
    fd_config = SimpleNamespace(**{section: SimpleNamespace(**settings)})
    with pytest.raises(ValueError, match=message):
        unloaded_moe(E, H, I, fd_config=fd_config)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, ValueError, "quantized as NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, ValueError, "group_size 32"),
        ({"quant_algo": "NVFP4", "ignore": "lm_head"}, TypeError, "ignore must be a list"),
        ({}, ValueError, "declares no quantization"),
        ({"quantization": "modelopt_fp4"}, ValueError, "--quantization nvfp4 quantizes"),
        ({"quantization": "nvfp4", "dense": True}, ValueError, r"but got \['dense'\]"),
        ({"quantization": "nvfp4", "quantize_dense": "no"}, TypeError, "true or false"),
        ({"quantization": "nvfp4", "method": "best"}, ValueError, "'nearest' or 'search'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ValueError, "block FP8, not"),
    ],
)
def test_bad_configs(config, error, message):
    with pytest.raises(error, match=message):
        NVFP4Config.from_config(config)


@pytest.mark.parametrize(
    "file", ["glm4_moe_modelopt/hf_quant_config.json", "deepseek_v3_ct/config.json"]
)
def test_exclusions_decide_where_there_are_no_files(file):
    content = json.loads((CHECKPOINTS / file).read_text())
    config = NVFP4Config.from_config(content.get("quantization_config", content))
    prefixes = ["self_attn.qkv_proj", "mlp.gate", "mlp.shared_experts.up_gate_proj"]
    layers = [layer_with(weight_shape=[H, H], prefix=f"ernie.layers.1.{p}") for p in prefixes]
    assert [config.get_quant_method(layer) is not None for layer in layers] == [False, False, True]
    assert config.name() == "modelopt_fp4"
    assert config.get_quant_method(layer_with()) is None


@pytest.mark.parametrize(
    "pattern", ["model.layers.1.*", "*.1.mlp.experts.*.up_proj", "model.layers.1.mlp.experts.5"]
)
def test_experts_can_be_excluded_on_load(pattern):
    config = NVFP4Config.from_config({"quantization": "nvfp4", "ignore": [pattern]})
    keys = [f"ernie.layers.{n}.mlp.experts.{{}}.down_proj.weight" for n in (1, 10)]
    sizes = {"moe_intermediate_size": I, "num_experts": E}
    layers = [layer_with(**sizes, weight_key_map={"down_proj_expert_weight_key": k}) for k in keys]
    assert [config.get_quant_method(layer) is not None for layer in layers] == [False, True]


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("weight_scale", (), (192, 256)),
        ("weight_scale", (192, 1), (1, 256)),
        ("weight_scale", (2, 1, 2, 1), (128, 128)),  # ModelOpt's blocks, the last one partial
        ("weight_scale_inv", (2, 2), (128, 128)),
        ("weight_scale", (192, 8), (1, 32)),  # MXFP8
    ],
)
def test_fp8_beside_nvfp4_is_decoded(cpu, tmp_path, name, shape, block):
    rng = np.random.default_rng(0)
    weight = rng.choice([code for code in range(256) if code & 127 != 127], (192, 256))
    weight, exponents = weight.astype(np.uint8).view(FP8), rng.integers(-9, 3, shape)
    scales = np.asarray(2.0**exponents, np.float32)
    stored = (exponents + 127).astype(np.uint8) if block == (1, 32) else scales
    write_tensors(tmp_path / WEIGHTS, {"a.o_proj.weight": weight, f"a.o_proj.{name}": stored})
    tensors = [("a.o_proj.weight", tensor(weight.view(np.uint8)))]
    ((_, decoded),) = CheckpointIndex(find_shards(tmp_path)).translate(tensors)
    spread = np.kron(scales.reshape(-(-192 // block[0]), -1), np.ones(block))[:192]
    np.testing.assert_array_equal(floats(decoded), weight.astype(np.float32) * spread)


def test_a_draft_model_in_fp8_alone_is_refused(tmp_path):
    """FastDeploy gives a draft's layers the main model's quantization config."""
    name = "model.layers.0.self_attn.o_proj"
    write_tensors(tmp_path / WEIGHTS, {f"{name}.weight": np.ones((32, 64), FP8)})
    whole = SimpleNamespace(model_config=SimpleNamespace(model=str(tmp_path)))
    layer = layer_with(prefix=name, weight_shape=[64, 32], fd_config=whole)
    with pytest.raises(CheckpointError, match=r"o_proj.weight is FP8, in a folder that has no"):
        NVFP4Config().get_quant_method(layer)


def test_a_copy_of_the_config_takes_no_weights_along():
    folder = CHECKPOINTS / "qwen3_moe_ct"
    whole = SimpleNamespace(model_config=SimpleNamespace(model=str(folder)))
    config = NVFP4Config()
    assert config.get_quant_method(layer_with(moe_intermediate_size=I, fd_config=whole))
    assert len(pickle.dumps(config)) < (folder / WEIGHTS).stat().st_size / 20


def test_stacked_experts_are_refused():
    with pytest.raises(CheckpointError, match="stacked in one tensor"):
        CheckpointIndex(find_shards(CHECKPOINTS / "llama4_modelopt"))


def test_importing_leaves_fastdeploy_alone(tmp_path):
    (tmp_path / "fastdeploy.py").write_text("raise SystemExit('FastDeploy was imported')")
    script = f"""if True:
        import sys
        sys.path[:0] = {[str(tmp_path), *sys.path]}
        import paddle_moe_ops.fastdeploy_plugin
        assert "paddle" not in sys.modules
        import paddle_moe_ops.quantization
    """
    subprocess.run([sys.executable, "-c", script], check=True)
