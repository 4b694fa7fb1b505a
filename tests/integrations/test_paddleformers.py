import os
import re
import shutil
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
from invariance import every_call_asks
from paddleformers_models import (
    MODELS,
    NEEDS_PADDLEFORMERS,
    build,
    config,
    load,
    logits,
    model_class,
)
from reference_quantizer import round_trip, search
from tensors import HALF_TYPES, assert_close, floats, relative_error, rounded, tensor

from paddle_moe_ops.nn import NVFP4Experts, swap_experts

pytestmark = NEEDS_PADDLEFORMERS
SUPPORTED = ["qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"]
BLOCKS = ["model.layers.1.mlp", "model.layers.2.mlp"]
ERNIE_SIZES = (
    *("vocab_size", "hidden_size", "moe_intermediate_size", "num_attention_heads"),
    *("rms_norm_eps", "rope_parameters"),
)
each_family = pytest.mark.parametrize("family", SUPPORTED)
each_form = pytest.mark.parametrize("stacked", [False, True], ids=["list", "stacked"])

OFFLINE_IMPORT = """
import sys
import paddle_moe_ops.nn

assert "paddleformers" not in sys.modules, "paddle_moe_ops.nn imported paddleformers"
attempts = []

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        attempts.append((event, arguments))
        raise OSError("no network in this test")

sys.addaudithook(refuse)
import paddleformers_models as models

for family in models.FAMILIES:
    models.build(family)
assert not attempts, attempts
"""


def dequantize_in_place(model):
    """Leaves a float model that computes what the swapped one should."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            parts = np.split(weight.numpy(), 2 if re.search("gate_up|up_gate", name) else 1, -1)
            weight.set_value(np.concatenate([round_trip(part) for part in parts], -1))
    return model


def assert_refused(model, message):
    before = {name: (value, value.numpy()) for name, value in model.state_dict().items()}
    flags = [getattr(layer, "fd_fallback", None) for layer in model.sublayers()]
    with pytest.raises((TypeError, ValueError), match=message):
        swap_experts(model)
    assert [getattr(layer, "fd_fallback", None) for layer in model.sublayers()] == flags
    assert list(model.state_dict()) == list(before)
    for name, value in model.state_dict().items():
        assert value is before[name][0]
        np.testing.assert_array_equal(value.numpy(), before[name][1])


def test_importing_is_optional_and_offline():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", OFFLINE_IMPORT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


@each_family
@each_form
def test_equals_the_model_with_dequantized_weights(family, stacked):
    model = build(family, fd_fallback=stacked)
    unquantized = logits(model)
    routers = [layer.mlp.gate for layer in model.model.layers[1:]]
    float_experts = [weakref.ref(p) for n, p in model.named_parameters() if ".experts." in n]
    always_sparse = ["model.layers.0.mlp"] if family == "qwen2_moe" else []
    assert swap_experts(model) == always_sparse + BLOCKS
    expected = logits(dequantize_in_place(build(family, fd_fallback=stacked)))
    assert relative_error(logits(model), expected) < 2e-5
    assert relative_error(unquantized, expected) > 0.02
    assert [layer.mlp.gate for layer in model.model.layers[1:]] == routers
    assert float_experts
    assert all(reference() is None for reference in float_experts)


def test_searching_for_scales():
    model = build("qwen3_moe", fd_fallback=False)
    block = model.model.layers[1].mlp
    expected = search(np.stack([expert.down_proj.weight.numpy().T for expert in block.experts]))
    swap_experts(model, method="search")
    scales = block.experts.state_dict()["down_proj.weight_scale"]
    np.testing.assert_array_equal(scales.numpy(), expected.scales)


def test_experts_in_w4a8():
    model, exact = build("qwen3_moe"), logits(dequantize_in_place(build("qwen3_moe")))
    with pytest.raises(ValueError, match="'w4a4' needs activation scales"):
        swap_experts(model, precision="w4a4")
    swap_experts(model, precision="w4a8")
    assert 0.002 < relative_error(logits(model), exact) < 0.08


def test_batch_invariant_experts():
    model = build("qwen3_moe")
    swap_experts(model, batch_invariant=True)
    with every_call_asks(True):
        logits(model)


@each_family
@each_form
def test_the_state_round_trips_through_a_file(family, stacked, tmp_path):
    model, other = build(family, fd_fallback=stacked), build(family, seed=1)
    swap_experts(model)
    swap_experts(other)
    paddle.save(model.state_dict(), str(tmp_path / "state"))
    state = paddle.load(str(tmp_path / "state"))
    assert state["model.layers.1.mlp.experts.down_proj.weight"].shape[1:] == [64, 24]
    assert other.set_state_dict(state) == ([], [])
    expected = logits(dequantize_in_place(build(family, fd_fallback=stacked)))
    assert relative_error(logits(other), expected) < 2e-5


@each_form
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_16_bit_experts(stacked, dtype):
    """Paddle cannot run the rest of such a model on the CPU."""
    model, exact = (build("qwen3_moe", fd_fallback=stacked) for _ in range(2))
    for weight in exact.parameters():
        weight.set_value(rounded(weight.numpy(), dtype))
    swap_experts(model.to(dtype=dtype))
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(5, 64)), dtype)
    block = dequantize_in_place(exact).model.layers[1].mlp
    expected, router_logits = block(tensor(x))
    weights, ids = paddle.topk(paddle.nn.functional.softmax(router_logits), 2)
    weights = floats(weights / weights.sum(-1, keepdim=True))
    out = model.model.layers[1].mlp.experts(tensor(x, dtype), ids, tensor(weights, dtype))
    assert_close(out, floats(expected), dtype)


def test_a_second_call_swaps_only_what_is_left():
    model = build("glm4_moe")
    assert swap_experts(model.model.layers[1].mlp) == [""]
    assert swap_experts(model) == BLOCKS[1:]
    assert swap_experts(model) == []
    assert isinstance(model.model.layers[2].mlp.experts, NVFP4Experts)
    assert relative_error(logits(model), logits(dequantize_in_place(build("glm4_moe")))) < 2e-5


def test_generation():
    model, exact = build("qwen3_moe"), dequantize_in_place(build("qwen3_moe"))
    swap_experts(model)
    prompt = tensor(np.array([[3, 5, 7]]))
    actual, expected = (m.generate(prompt, max_new_tokens=6)[0].numpy() for m in (model, exact))
    assert expected.shape == (1, 6)
    np.testing.assert_array_equal(actual, expected)


def test_ernie_equals_transformers(tmp_path):
    """Its float block runs only on a GPU, so the reference is stored."""
    folder = shutil.copytree(MODELS / "ernie4_5_moe_bf16", tmp_path / "copy")
    settings = {"dtype": "float32", "num_nextn_predict_layers": 0}
    model = model_class("ernie4_5_moe").from_pretrained(str(folder), **settings)
    model.config.fuse_rms_norm = False
    model.eval()
    assert (swap_experts(model), swap_experts(model)) == (BLOCKS, [])
    expected = np.load(folder / "expected.npz")
    assert relative_error(logits(model, expected["tokens"]), expected["logits_routed"]) < 2e-5
    assert model.generate(tensor(expected["tokens"]), max_new_tokens=2)[0].shape == [2, 2]

    other = build("ernie4_5_moe", **{key: getattr(model.config, key) for key in ERNIE_SIZES})
    swap_experts(other)
    assert other.set_state_dict(model.state_dict()) == ([], [])
    np.testing.assert_array_equal(logits(other), logits(model))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ernie_with_no_bias_shared_experts_or_normalization(scoring):
    plain = {"moe_use_aux_free": False, "moe_num_shared_experts": 0, "moe_norm_gate_logits": False}
    model, exact = (build("ernie4_5_moe", scoring_func=scoring, **plain) for _ in range(2))
    swap_experts(model)
    block = dequantize_in_place(exact).model.layers[1].mlp
    x = tensor(np.random.default_rng(0).normal(size=(5, 64)), "float32")
    scores = floats(block.gate.act(block.gate(x)[0]))
    scores *= scores >= np.sort(scores)[:, -2:-1]
    expected = sum(scores[:, [e]] * floats(mlp(x)) for e, mlp in enumerate(block.experts))
    assert relative_error(floats(model.model.layers[1].mlp(x)[0]), expected) < 2e-5


@pytest.mark.parametrize("setting", ["moe_group_experts", "moe_use_token_type_bias"])
def test_ernies_other_routing_is_refused(setting):
    assert_refused(build("ernie4_5_moe", **{setting: True}), f"layers.1.mlp .* has {setting}")


def test_gpt_oss_is_refused():
    assert_refused(build("gpt_oss"), r"layers.0.mlp \(GptOssMLP\): .* biased swigluoai")


def test_a_model_with_no_moe_is_refused():
    model = build("qwen3_moe", mlp_only_layers=[0, 1, 2])
    assert_refused(model, "Qwen3MoeForCausalLMDeprecated has no MoE block")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "activation of experts.0 must be Silu, but is GELU"),
        ({"hidden_act": "relu", "fd_fallback": True}, "of experts must be Silu, but is ReLU"),
        ({"mlp_bias": True}, "experts.0.down_proj has a bias"),
        ({"moe_intermediate_size": 40}, "intermediate_size must be .* 16, but is 40"),
        ({"num_experts": 34, "num_experts_per_tok": 33}, "top_k is 33, past the limit"),
    ],
)
def test_other_experts_are_refused(changes, message):
    assert_refused(build("qwen3_moe", **changes), f"layers.1.mlp .*{message}")


@each_form
def test_a_nan_in_the_last_block_leaves_the_first_alone(stacked):
    model = build("deepseek_v3", fd_fallback=stacked)
    weight = model.model.layers[2].mlp.experts.parameters()[-1]
    values = weight.numpy()
    values.flat[-1] = np.nan
    weight.set_value(values)
    name = r"down_proj\[7\]" if stacked else r"7\.down_proj"
    assert_refused(model, f"model.layers.2.mlp.experts.{name} holds NaN")


def test_a_lora_expert_is_refused():
    model = build("glm4_moe")
    lora = load("peft.lora.lora_layers").LoRALinear(48, 64, r=2, bias_attr=False)
    model.model.layers[2].mlp.experts[3].down_proj = lora
    assert_refused(model, "layers.2.mlp .* experts.3.down_proj must be .* but is LoRALinear")


def test_a_tensor_parallel_block_is_refused():
    model = build("qwen3_moe")
    split = config("qwen3_moe", tensor_model_parallel_size=2, fd_fallback=True)
    model.model.layers[2].mlp = type(model.model.layers[2].mlp)(split)
    assert_refused(model, "layers.2.mlp .* tensor-parallel over 2 ranks")


def test_an_expert_parallel_block_is_refused():
    model = build("qwen3_moe")
    factory = load("nn.moe_deepep.moe_factory").QuickAccessMoEFactory
    model.model.layers[2].mlp = factory.create_from_model_name(
        pretrained_config=model.config,
        expert_class=type(model.model.layers[0].mlp),
        gate_activation="softmax",
        expert_activation="silu",
        train_topk_method="greedy",
        inference_topk_method="greedy",
        transpose_gate_weight=False,
    )
    assert_refused(model, r"layers.2.mlp \(ModularMoELayer\): this block is expert-parallel")


def test_a_subclass_of_a_block_is_refused():
    model = build("qwen3_moe")

    class Custom(type(model.model.layers[2].mlp)):
        pass

    model.model.layers[2].mlp = Custom(model.config)
    assert_refused(model, r"Custom\): this block is not supported; these are: Qwen2Moe")


def test_a_pipeline_model_is_refused():
    class Stage(paddle.distributed.fleet.meta_parallel.PipelineLayer):
        def __init__(self, block):
            paddle.nn.Layer.__init__(self)  # its parent's needs a process group
            self.block = block

    assert_refused(Stage(build("qwen3_moe").model.layers[1].mlp), "Stage is a pipeline model")
