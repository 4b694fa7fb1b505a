"""Whole models through FastDeploy's own code. test_fastdeploy.py starts this, and so can you:

FASTDEPLOY_SRC=<tree> python -m pytest tests/integrations/inside_fastdeploy.py
"""

import copy
import importlib
import inspect
import json
import logging
import re
import sys
from functools import partial
from types import SimpleNamespace

import fastdeploy_worker as worker

# isort: split
import numpy as np
import paddle
import pytest
import reference
from deep_ep_buffer import Buffer
from fastdeploy import envs
from fastdeploy import utils as fastdeploy_utils
from fastdeploy.model_executor import load_weight_utils, utils
from fastdeploy.model_executor.layers import quantization, rotary_embedding
from fastdeploy.model_executor.layers.linear import LinearBase, ReplicatedLinear
from fastdeploy.model_executor.layers.moe.fused_moe_backend_base import MoEMethodBase
from fastdeploy.model_executor.model_loader import default_loader_v1
from files import WEIGHTS, all_tensors, altered, edit, expected_of, write_tensors
from invariance import every_call_asks
from layouts import as_transformers_5_holds_ernie_vl, relayout, rename
from paddle.distributed.communication.group import Group
from reference_fp8 import to_block_fp8
from reference_quantizer import quantize, search
from reference_w4a8 import PROMISE
from tensors import (
    assert_close,
    captured,
    floats,
    nvfp4,
    overwrite,
    relative_error,
    rounded,
    tensor,
)
from whole_models import BF16, YARN, experts_of, matrix_of, put_matrix, whole_model

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy import peer_memory, wrappers
from paddle_moe_ops.checkpoint import CheckpointError, quantize_checkpoint
from paddle_moe_ops.distributed import close_peer_memory
from paddle_moe_ops.quantization import NVFP4Config, NVFP4LinearMethod, NVFP4MoEMethod

QWEN, SPLIT = "qwen3_moe_modelopt", "qwen3_moe_modelopt_i192_split"
DEEPSEEK, GLM, ERNIE = "deepseek_v3_modelopt", "glm4_moe_modelopt", "ernie4_5_moe_modelopt"
MERGED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
    "up_gate_proj": ["gate_proj", "up_proj"],
}
MIX = {"quantization": "mix_quant", "moe_quant_type": "nvfp4"}
# The models round to bfloat16 between the shared expert's steps, and again after adding it.
BLOCK_TOLERANCE = 0.008


@pytest.fixture(autouse=True)
def stand_in_for_deep_ep(monkeypatch):
    module = SimpleNamespace(Buffer=Buffer)
    monkeypatch.setattr(paddle.distributed.communication, "deep_ep", module, raising=False)


@pytest.fixture
def console():
    """The messages that reach FastDeploy's console logger."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    fastdeploy_utils.console_logger.addHandler(handler)
    yield messages
    fastdeploy_utils.console_logger.removeHandler(handler)


def block_of(model, number):
    return (model.ernie if hasattr(model, "ernie") else model.model).layers[number].mlp


def run_block(models, name, key="out"):
    """Checks the sum over tensor-parallel `models` against transformers' result."""
    number, expected = expected_of(name)
    x = tensor(expected["x"], "bfloat16")
    out = sum(floats(block_of(model, number)(x, None)) for model in models)
    assert_close(tensor(out, "bfloat16"), expected[key], "bfloat16", tolerance=BLOCK_TOLERANCE)


def linear_layers(model):
    return {
        re.sub(r"^(ernie|qwen2)\.", "model.", name): layer
        for name, layer in model.named_sublayers()
        if isinstance(layer, LinearBase) and not name.endswith((".gate", ".router", "kv_b_proj"))
    }


def nvfp4_layers(model):
    layers = linear_layers(model).items()
    return {name for name, layer in layers if isinstance(layer.quant_method, NVFP4LinearMethod)}


def modules_in(name):
    parent, _, last = name.rpartition(".")
    return [f"{parent}.{module}" for module in MERGED.get(last, [last])]


def check_linear_layers(model, tensors, rank=0, ranks=1):
    """Each against this rank's share of the checkpoint's matrices."""
    rng = np.random.default_rng(1)
    for name, layer in linear_layers(model).items():
        parts = []
        for module in modules_in(name):
            matrix = matrix_of(tensors, module)
            bias = tensors.get(f"{module}.bias", np.zeros(len(matrix))).astype(np.float32)
            if module.endswith(("o_proj", "down_proj")):
                matrix = np.split(matrix, ranks, 1)[rank]
            elif "_a_proj" not in module:
                is_kv = module.endswith(("k_proj", "v_proj"))
                count = min(ranks, layer.kv_num_heads) if is_kv else ranks
                matrix, bias = (np.split(a, count)[rank * count // ranks] for a in (matrix, bias))
            parts.append((matrix, bias))
        matrix, bias = map(np.concatenate, zip(*parts, strict=True))
        x = rounded(rng.normal(size=(5, matrix.shape[1])), "bfloat16")
        assert_close(layer(tensor(x, "bfloat16")), x @ matrix.T + bias, "bfloat16")


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        (QWEN, "modelopt"),
        (SPLIT, "bf16"),  # only hf_quant_config.json; gate and up have different global scales
        ("qwen3_moe_modelopt_mixed_w4a16", "fp8"),
        ("qwen3_moe_ct", "ct"),
        (DEEPSEEK, "modelopt"),
        ("deepseek_v3_ct", "bf16"),  # `re:` exclusions, and no topk_method
        (GLM, "bf16"),
        (ERNIE, "bf16"),
        (ERNIE, "modelopt"),  # against its exclusions
    ],
)
def test_published_checkpoints(device, tmp_path, name, attention):
    tensors = whole_model(name, tmp_path, attention)
    model = worker.load(tmp_path)
    assert isinstance(block_of(model, expected_of(name)[0]).experts.quant_method, NVFP4MoEMethod)
    is_nvfp4 = attention in ("modelopt", "ct")
    assert nvfp4_layers(model) == {n for n in linear_layers(model) if is_nvfp4 or ".mlp." in n}
    run_block([model], name)
    check_linear_layers(model, tensors)


STACKS = {"stack": "short", "fused": "gate_up_proj", "compressed": True}


@pytest.mark.parametrize(
    ("name", "layout", "prefix"),
    [
        (SPLIT, STACKS, "model.language_model.language_model."),
        (SPLIT, None, "language_model.model."),
        (DEEPSEEK, {"stack": "modelopt", "fused": "gate_up_proj", "transposed": True}, "model."),
        (DEEPSEEK, {"names": ("w1", "w3", "w2")}, ""),
        (ERNIE, {"fused": "gate_up_proj"}, "model."),
        ("gpt_oss_modelopt", {"interleaved": True}, "model."),
    ],
)
def test_other_layouts(device, tmp_path, name, layout, prefix):
    stored = whole_model(name, tmp_path, "modelopt")
    with altered(tmp_path) as tensors:
        if layout:
            relayout(tensors, **layout)
        rename(tensors, r"^model\.", prefix)
        rename(tensors, r"\.moe_statics", ".gate.moe_statics")
    ranks = 2 if name in (SPLIT, DEEPSEEK) else 1
    models = [worker.load(tmp_path, tp=ranks, rank=rank) for rank in range(ranks)]
    run_block(models, name)
    assert nvfp4_layers(models[0]) == linear_layers(models[0]).keys()
    check_linear_layers(models[0], stored, 0, ranks)
    embeddings = (models[0].ernie if name == ERNIE else models[0].model).embed_tokens.embeddings
    assert floats(embeddings.weight)[0].tolist() == stored["model.embed_tokens.weight"][0].tolist()


def test_the_head_under_a_prefix_and_beside_a_drafts(cpu, tmp_path):
    head = whole_model(SPLIT, tmp_path)["lm_head.weight"]
    with altered(tmp_path) as tensors:
        rename(tensors, "^", "language_model.")
        tensors["mtp.lm_head.weight"] = np.zeros_like(head)
    np.testing.assert_array_equal(floats(worker.load(tmp_path).lm_head.linear.weight), head.T)


def test_paddles_format_under_pytorchs_prefix_is_left_to_fastdeploy(cpu, tmp_path):
    whole_model("ernie4_5_moe_bf16", tmp_path)
    as_paddle_format(tmp_path)
    with altered(tmp_path) as tensors:
        rename(tensors, r"^ernie\.", "model.")
    worker.configure(tmp_path, "nvfp4")
    held = dict(load_weight_utils.get_weight_iterator(str(tmp_path)))
    assert {n: tuple(t.shape) for n, t in held.items()} == {n: t.shape for n, t in tensors.items()}


def test_stacks_under_expert_parallelism(device, tmp_path):
    whole_model(SPLIT, tmp_path, num_max_dispatch_tokens_per_rank=64)
    with altered(tmp_path) as tensors:
        relayout(tensors, **STACKS)
    blocks = [block_of(worker.load(tmp_path, ep=2, rank=rank), 0) for rank in range(2)]
    expected = expected_of(SPLIT)[1]
    x = tensor(expected["x"], "bfloat16")
    for out in Buffer.together([partial(b.experts, x, b.gate) for b in blocks], 4):
        assert_close(out, expected["out"], "bfloat16")


@pytest.mark.parametrize("transposed", [False, True])
def test_16_bit_stacks_are_quantized_on_load(device, tmp_path, transposed):
    whole_model(name := "ernie4_5_moe_bf16", tmp_path)
    with altered(tmp_path) as tensors:
        relayout(tensors, stack="modelopt", fused="gate_up_proj", transposed=transposed)
    model = worker.load(tmp_path, {"quantization": "nvfp4", "quantize_dense": True})
    run_block([model], name, "out_nvfp4")


@pytest.mark.parametrize("layout", [{}, {"stack": "modelopt", "fused": "gate_up_proj"}])
def test_routed_experts_in_fp8_reach_fastdeploys_method_as_floats(cpu, tmp_path, layout):
    whole_model(SPLIT, tmp_path, "modelopt")
    with altered(tmp_path) as tensors:
        for module in {name.rpartition(".")[0] for name in tensors if ".experts." in name}:
            shape = matrix_of(tensors, module).shape
            put_matrix(
                tensors, module, shape, "fp8", np.random.default_rng(int(module.split(".")[5]))
            )
        expected = matrix_of(tensors, "model.layers.0.mlp.experts.5.down_proj")
        relayout(tensors, **layout)
    held = floats(block_of(worker.load(tmp_path), 0).experts.down_proj_weight)[5]
    np.testing.assert_allclose(held.T, expected, rtol=2**-8)


def test_mxfp4_from_compressed_tensors(device, tmp_path, monkeypatch):
    monkeypatch.setenv(TAKE_MXFP4, "1")
    whole_model(name := "deepseek_v3_ct_mxfp4", tmp_path)
    run_block([worker.load(tmp_path)], name)


@pytest.mark.parametrize(
    ("name", "model", "own"),
    [
        (SPLIT, {"num_experts_per_tok": 1}, {"num_experts_per_tok": 3}),
        (SPLIT, {"moe_intermediate_size": 256}, {"moe_intermediate_size": 192}),
        (GLM, {"n_routed_experts": 16}, {"n_routed_experts": 8}),
    ],
)
def test_settings_that_differ_by_layer(device, tmp_path, name, model, own):
    layers = {str(expected_of(name)[0]): own}
    whole_model(name, tmp_path, per_layer_config=layers, moe_layer_start_index=1, **model)
    run_block([worker.load(tmp_path)], name)
    if "moe_intermediate_size" not in own:
        with pytest.raises(CheckpointError, match="under expert parallelism every layer needs"):
            worker.load(tmp_path, ep=2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("experts.3.up_proj.bias", "up_proj.bias, which config.json does not account for"),
        ("experts.down_proj", r"both .*experts.0.down_proj.weight and .*experts.down_proj,"),
    ],
)
def test_what_the_layers_refuse_is_refused(cpu, tmp_path, extra, message):
    whole_model(SPLIT, tmp_path)
    with altered(tmp_path) as tensors:
        tensors[f"model.layers.0.mlp.{extra}"] = np.ones(192, BF16)
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


@pytest.fixture
def without_encoders(monkeypatch):
    """Leaves the vision encoder out of a class of FastDeploy's."""

    def patch(module, name):
        model = getattr(importlib.import_module(f"fastdeploy.model_executor.models.{module}"), name)
        for method in ("_init_vision_model", "_init_resampler_model_model"):
            monkeypatch.setattr(model, method, lambda *_: paddle.nn.Layer(), raising=False)

    return patch


@pytest.mark.parametrize("layout", [{}, STACKS | {"transposed": True}])
def test_qwen3_vl(device, tmp_path, without_encoders, layout):
    without_encoders("qwen3_vl.qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")
    stored = whole_model(name := "qwen3_vl_moe_modelopt", tmp_path, "modelopt", head_dim=48)
    with altered(tmp_path) as tensors:
        relayout(tensors, **layout)
        rename(tensors, r"^model\.(?!language)", "model.language_model.")
    run_block([model := worker.load(tmp_path)], name)
    check_linear_layers(model, {n.replace("language_model.", ""): t for n, t in stored.items()})


@pytest.mark.parametrize("transformers_5", [False, True])
def test_ernie_vl(device, tmp_path, without_encoders, transformers_5):
    without_encoders("ernie4_5_vl.ernie4_5_vl_moe", "Ernie4_5_VLMoeForConditionalGeneration")
    published = {"model_type": "ernie4_5_moe_vl", "moe_num_experts": [4, 4], "im_patch_id": 5}
    whole_model(name := "ernie4_5_vl_moe_modelopt", tmp_path, moe_layer_start_index=0, **published)
    if transformers_5:
        with altered(tmp_path) as tensors:
            as_transformers_5_holds_ernie_vl(tensors)
    block, expected = block_of(worker.load(tmp_path), 0), expected_of(name)[1]
    x = tensor(expected["x"], "bfloat16")
    for routed, key in ((block.text_fused_moe, "out"), (block.image_fused_moe, "image_out")):
        out = routed(x, None) + block.shared_experts(x)
        assert_close(out, expected[key], "bfloat16", tolerance=BLOCK_TOLERANCE)


def test_glm_4_7_flash(device, tmp_path):
    models = importlib.import_module("fastdeploy.model_executor.models.deepseek_v3")
    if not hasattr(models, "Glm4MoeLiteForCausalLM"):
        pytest.skip("FastDeploy 2.6 has no such model")
    whole_model(name := "glm4_moe_lite_modelopt", tmp_path, first_k_dense_replace=0)
    run_block([worker.load(tmp_path)], name)


def test_a_dense_qwen2(cpu, tmp_path):
    """FastDeploy's names for its layers begin with `qwen2`."""
    settings = {"architectures": ["Qwen2ForCausalLM"], "intermediate_size": 64}
    whole_model(SPLIT, tmp_path, "modelopt", attention_bias=True, **settings)
    rng = np.random.default_rng(0)
    with altered(tmp_path) as tensors:
        for name in [name for name in tensors if ".mlp." in name]:
            del tensors[name]
        for role, shape in {"gate": (64, 128), "up": (64, 128), "down": (128, 64)}.items():
            put_matrix(tensors, f"model.layers.0.mlp.{role}_proj", shape, "modelopt", rng)
    model = worker.load(tmp_path)
    assert len(nvfp4_layers(model)) == 4
    check_linear_layers(model, tensors)


def test_merged_biases(device, tmp_path):
    tensors = whole_model(GLM, tmp_path, "modelopt", attention_bias=True)
    check_linear_layers(worker.load(tmp_path), tensors)


def test_only_packed_weights_stay(device, tmp_path):
    tensors = whole_model(QWEN, tmp_path, "modelopt")
    model = worker.load(tmp_path)
    held = sum(p.size * p.element_size() for p in model.parameters())
    assert held < 1.05 * sum(array.nbytes for array in tensors.values())
    experts = block_of(model, 0).experts
    assert all(name.startswith("nvfp4_packed") for name, _ in experts.named_parameters())


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [(SPLIT, 4, {"num_attention_heads": 4}), (DEEPSEEK, 2, {})],  # 4 ranks share 2 KV heads
)
def test_tensor_parallel_shards(device, tmp_path, name, ranks, settings):
    tensors = whole_model(name, tmp_path, "modelopt", **settings)
    models = [worker.load(tmp_path, tp=ranks, rank=rank) for rank in range(ranks)]
    run_block(models, name)
    for rank, model in enumerate(models):
        check_linear_layers(model, tensors, rank, ranks)


@pytest.mark.parametrize("seed", [0, 1])
def test_tensors_come_in_any_order_and_twice(device, tmp_path, monkeypatch, seed):
    def shuffled(*args, original=default_loader_v1.get_weight_iterator, **kwargs):
        tensors = list(original(*args, **kwargs))
        order = np.random.default_rng(seed).permutation(len(tensors))
        return (tensors[index] for index in [*order, *order[::7]])

    tensors = whole_model(SPLIT, tmp_path, "modelopt")
    monkeypatch.setattr(default_loader_v1, "get_weight_iterator", shuffled)
    models = [worker.load(tmp_path, tp=2, rank=rank) for rank in range(2)]
    run_block(models, SPLIT)
    check_linear_layers(models[1], tensors, 1, 2)


def test_parameters_in_the_checkpoint_layout_never_take_memory(device, tmp_path, monkeypatch):
    held = {}

    def finish(method, layer, original=NVFP4MoEMethod.process_weights_after_loading):
        held.update({name: p._is_initialized() for name, p in layer.named_parameters()})
        original(method, layer)

    monkeypatch.setattr(NVFP4MoEMethod, "process_weights_after_loading", finish)
    whole_model(SPLIT, tmp_path)
    run_block([worker.load(tmp_path)], SPLIT)
    assert len(held) == 8
    assert not any(held.values())


def test_a_served_layer_takes_an_update(device, tmp_path):
    whole_model(SPLIT, tmp_path)
    block, golden = block_of(worker.load(tmp_path), 0), expected_of(SPLIT)[1]
    new = reference.random_experts(np.random.default_rng(0), 8, 128, 192)
    block.experts.nvfp4_packed.update_(range(8), *map(nvfp4, new))
    expected = reference.moe(golden["x"], new, golden["topk_ids"], golden["topk_weights"])
    assert_close(block(tensor(golden["x"], "bfloat16"), None), expected, "bfloat16")


def test_pre_sharded_weights(device, tmp_path):
    def share(name, array, rank):
        if array.ndim < 2 or ".mlp.gate." in name:
            return array
        return np.split(array, 2, axis=int("down_proj" in name or "o_proj" in name))[rank]

    tensors = whole_model("qwen3_moe_ct", tmp_path, "ct")
    (tmp_path / WEIGHTS).unlink()
    for rank in range(2):
        (tmp_path / f"rank{rank}").mkdir()
        shares = {name: share(name, array, rank) for name, array in tensors.items()}
        write_tensors(tmp_path / f"rank{rank}" / WEIGHTS, shares)
    models = [worker.load(tmp_path, tp=2, rank=rank) for rank in range(2)]
    run_block(models, "qwen3_moe_ct")
    for rank, model in enumerate(models):
        check_linear_layers(model, tensors, rank, 2)


def test_a_split_inside_a_block_is_refused(cpu, tmp_path):
    whole_model(GLM, tmp_path)
    with pytest.raises(ValueError, match=r"0.mlp.down_proj has input_size 40 on this rank"):
        worker.load(tmp_path, tp=2)


def test_layers_that_need_floats_get_them(device, tmp_path):
    """The head, the router, kv_b_proj, and a merged layer of which only a part is NVFP4."""
    whole_model(DEEPSEEK, tmp_path, "modelopt")
    rng, attention = np.random.default_rng(2), "model.layers.1.self_attn"
    with altered(tmp_path) as tensors:
        put_matrix(tensors, "lm_head", (64, 256), "modelopt", rng)
        put_matrix(tensors, "model.layers.1.mlp.gate", (16, 256), "ct", rng)
        put_matrix(tensors, f"{attention}.q_a_proj", (32, 256), "bf16", rng)
    model = worker.load(tmp_path)
    assert linear_layers(model).keys() - nvfp4_layers(model) == {f"{attention}.qkv_a_proj_with_mqa"}
    check_linear_layers(model, tensors)
    heads = matrix_of(tensors, f"{attention}.kv_b_proj").reshape(2, 256, 32)
    absorbed = model.model.layers[1].self_attn.kv_b_proj_bmm
    for held, matrix in [
        (model.lm_head.linear.weight, matrix_of(tensors, "lm_head").T),
        (block_of(model, 1).gate.weight, matrix_of(tensors, "model.layers.1.mlp.gate").T),
        (absorbed.k_b_proj_weight, heads[:, :128]),
        (absorbed.v_b_proj_weight, heads[:, 128:].swapaxes(1, 2)),
    ]:
        np.testing.assert_allclose(floats(held), matrix, rtol=2**-8)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("experts.5.up_proj.weight", r"experts.5.up_proj.weight is missing"),
        ("experts.5.up_proj.weight_scale", r"lacks weight_scale of .*experts \(expert 5, up\)$"),
        ("experts.0.down_proj.weight_scale_2", r"lacks weight_scale_2 of .*\(expert 0, down\)"),
        ("experts.7.*", r"lacks weight of .*experts \(expert 7, gate\), and 5 more"),
        ("experts.*", r"up_gate_proj_weight of model.layers.0.mlp.experts .* not set"),
        ("k_proj.*", r"lacks weight of model.layers.0.self_attn.qkv_proj \(k\)"),
    ],
)
def test_missing_tensors_are_named(cpu, tmp_path, lost, message):
    whole_model(SPLIT, tmp_path, "modelopt")
    with altered(tmp_path) as tensors:
        for name in [name for name in tensors if re.search(f"{lost}$", name)]:
            del tensors[name]
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("5.up_proj.weight", "lacks model.layers.0.mlp.experts.5.up_proj.weight"),
        ("7.*", "has 7 of the 8 experts of model.layers.0.mlp.experts"),
    ],
)
def test_tensors_missing_from_16_bit_experts_are_named(cpu, tmp_path, lost, message):
    whole_model(SPLIT, tmp_path, "modelopt")
    with altered(tmp_path) as tensors:
        for module in {name.rpartition(".")[0] for name in tensors if ".experts." in name}:
            weight = matrix_of(tensors, module).astype(BF16)
            for name in [name for name in tensors if name.startswith(f"{module}.")]:
                del tensors[name]
            if not re.search(f"experts.{lost}$", f"{module}.weight"):
                tensors[f"{module}.weight"] = weight
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight_scale_2", np.float32("nan"), r"experts.1.up_proj.weight_scale_2 is nan"),
        ("weight_scale_2", np.float32(1e4), r"experts.1.up_proj.weight_scale_2 .* inverted"),
        ("weight_scale", np.full((192, 8), 0x7F, np.uint8), r"layers.0.mlp.experts: .*NaN"),
        ("weight_scale", np.ones((192, 8), np.float32), "must be float8_e4m3fn, but is float32"),
        ("pre_quant_scale", np.ones(128, np.float32), "NVFP4_AWQ"),
    ],
)
def test_bad_tensors_are_named(cpu, tmp_path, name, value, message):
    whole_model(SPLIT, tmp_path)
    with altered(tmp_path) as tensors:
        tensors[f"model.layers.0.mlp.experts.1.up_proj.{name}"] = np.asarray(value)
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


def test_inverted_divisors_are_named(cpu, tmp_path):
    whole_model("qwen3_moe_ct", tmp_path)
    with altered(tmp_path) as tensors:
        tensors |= {n: 1 / t for n, t in tensors.items() if n.endswith("weight_global_scale")}
    with pytest.raises(CheckpointError, match=r"weight_global_scale .* inverted"):
        worker.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "flag", "stop"),
    [(*model, stop) for model in [(SPLIT, None), ("qwen3_moe_bf16", "nvfp4")] for stop in (1, 0.9)],
    ids=["the end", "a part", "the end, on load", "a part, on load"],
)
def test_a_stopped_download_is_named(cpu, tmp_path, name, flag, stop):
    whole_model(name, tmp_path)
    data = np.memmap(tmp_path / WEIGHTS, np.uint8)
    data[len(data) * 2 // 3 : int(len(data) * stop)] = 0
    data.flush()
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} has only zeros .* incomplete download"):
        worker.load(tmp_path, flag)


def test_int8_beside_nvfp4_is_refused(cpu, tmp_path):
    whole_model("qwen3_moe_ct", tmp_path)
    with altered(tmp_path) as tensors:
        name = "model.layers.0.self_attn.o_proj.weight"
        tensors[name] = np.ones(tensors[name].shape, np.int8)
        tensors[f"{name}_scale"] = np.full((len(tensors[name]), 1), 0.01, BF16)
    with pytest.raises(CheckpointError, match=r"o_proj.weight is I8"):
        worker.load(tmp_path)


def test_block_scales_stored_as_bytes(device, tmp_path):
    whole_model(SPLIT, tmp_path)
    with altered(tmp_path) as tensors:
        tensors |= {n: t.view(np.uint8) for n, t in tensors.items() if n.endswith("weight_scale")}
    run_block([worker.load(tmp_path)], SPLIT)


def test_rope_parameters(cpu, tmp_path):
    rope = {"rope_theta": 5e6, "partial_rotary_factor": 0.5} | YARN
    whole_model(DEEPSEEK, tmp_path, rope_parameters=rope)
    model = worker.load(tmp_path)
    attention = model.model.layers[0].self_attn
    assert (attention.rope_theta, attention.rope_scaling_factor) == (5e6, 40)
    assert model.fd_config.model_config.partial_rotary_factor == 0.5


def test_rope_parameters_of_a_vision_model(cpu, tmp_path):
    """Against what FastDeploy makes of transformers 4's spelling."""
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    whole_model(SPLIT, tmp_path / "4", rope_scaling=rope)
    whole_model(SPLIT, tmp_path / "5", rope_parameters=rope)
    old, new = (worker.config.ModelConfig({"model": str(tmp_path / name)}) for name in "45")
    assert (new.rope_3d, new.freq_allocation) == (old.rope_3d, old.freq_allocation)
    assert new.rope_scaling.items() >= old.rope_scaling.items()


def test_a_quantized_kv_cache_is_mentioned(cpu, tmp_path, console):
    whole_model(SPLIT, tmp_path)
    worker.configure(tmp_path)
    assert "KV cache" not in str(console)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    edit(tmp_path / "hf_quant_config.json", quantization=settings)
    worker.configure(tmp_path, MIX | {"kv_cache_quant_type": "block_wise_fp8"})
    assert "KV cache" not in str(console)
    worker.configure(tmp_path)
    assert "the cache stays 16-bit" in str(console)


def test_the_log_says_what_was_loaded(cpu, tmp_path, console):
    tensors = whole_model(QWEN, tmp_path, "modelopt")
    worker.load(tmp_path)
    layers = json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"]
    (line,) = (message for message in console if "loaded" in message)
    assert f"{layers} MoE layers and {2 * layers} linear layers as NVFP4 (W4A16), 0 of" in line
    stored = sum(array.nbytes for name, array in tensors.items() if "_proj." in name)
    assert stored <= int(re.search(r"([\d,]+) bytes", line)[1].replace(",", "")) < 1.05 * stored


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": False},
        {"norm_topk_prob": None},  # Qwen3's default is not to
        {"norm_topk_prob": False, "model_type": "a_family_that_only_fastdeploy_knows"},
    ],
)
def test_the_checkpoint_decides_whether_to_normalize(device, tmp_path, settings):
    tensors = whole_model(SPLIT, tmp_path, **settings)
    x, prefix = expected_of(SPLIT)[1]["x"], "model.layers.0.mlp"
    block = block_of(worker.load(tmp_path), 0)
    logits = x @ matrix_of(tensors, f"{prefix}.gate").T
    routing = reference.route(logits, block.experts.top_k, "softmax", 0, 1, 1)
    expected = reference.moe(x, experts_of(tensors, prefix, 8), *routing)
    assert_close(block(tensor(x, "bfloat16"), None), expected, "bfloat16")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (DEEPSEEK, {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        (DEEPSEEK, {"topk_method": "group_limited_greedy"}, "topk_method = 'group_limited"),
        (SPLIT, {"hidden_act": "gelu"}, "hidden_act 'gelu', but FastDeploy runs plain SwiGLU"),
        (GLM, {"swiglu_limit": 10}, "a swiglu_limit, but FastDeploy runs plain SwiGLU"),
    ],
)
def test_settings_that_fastdeploy_passes_over_are_refused(cpu, tmp_path, name, settings, message):
    whole_model(name, tmp_path, **settings)
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


def test_16_bit_experts_that_fastdeploy_would_normalize_are_refused(cpu, tmp_path):
    whole_model("qwen3_moe_bf16", tmp_path, norm_topk_prob=False)
    with pytest.raises(CheckpointError, match=r"0.mlp.experts is not NVFP4.*renormalize=False"):
        worker.load(tmp_path, {"quantization": "nvfp4", "ignore": ["model.layers.0.*"]})


def test_weights_survive_defragmenting(device, tmp_path):
    whole_model(DEEPSEEK, tmp_path, "modelopt")
    model = worker.load(tmp_path)
    for parameter in model.parameters():
        if parameter._is_initialized():
            utils._move_param(parameter, paddle.CPUPlace())
    utils._reload_model(model)
    run_block([model], DEEPSEEK)

    # The kernels read wherever the parameters now are: given zeros elsewhere, they give zeros.
    block = block_of(model, 1)
    for name, parameter in block.experts.named_parameters():
        if name.startswith("nvfp4_packed"):
            tensor(np.zeros_like(parameter.numpy()))._share_underline_tensor_to(parameter)
    assert not floats(block.experts(tensor(np.ones((3, 256)), "bfloat16"), block.gate)).any()


def glm_with_a_16_bit_draft(folder):
    """Returns the draft layer's tensors."""
    tensors = whole_model(GLM, folder, "modelopt")
    draft = {
        re.sub(r"layers\.1", "layers.2", name): array
        for name, array in tensors.items()
        if "layers.1" in name and "_proj" not in name
    }
    for module in {n.rpartition(".")[0] for n in tensors if "layers.1" in n and "_proj" in n}:
        weight = matrix_of(tensors, module).astype(BF16)
        draft[f"{module.replace('layers.1', 'layers.2')}.weight"] = weight
    write_tensors(folder / WEIGHTS, tensors | draft)
    return draft


def draft_of_glm(main):
    whole = copy.deepcopy(main.fd_config)
    whole.model_config.architectures = ["Glm4MTPForCausalLM"]
    whole.model_config.start_layer_index, whole.model_config.num_hidden_layers = 2, 1
    whole.speculative_config.sharing_model = main
    return worker.build(whole).model.layers["0"].mtp_block


def test_glms_16_bit_draft_layer(device, tmp_path):
    """It is layer 2 in the files. FastDeploy calls it layer 0, which in the files is NVFP4."""
    draft = glm_with_a_16_bit_draft(tmp_path)
    layer = draft_of_glm(worker.load(tmp_path))
    assert not nvfp4_layers(layer)
    assert not isinstance(layer.mlp.experts.quant_method, NVFP4MoEMethod)
    expected = matrix_of(draft, "model.layers.2.self_attn.o_proj").T
    np.testing.assert_array_equal(floats(layer.self_attn.o_proj.weight), expected)


@pytest.mark.parametrize(
    ("variable", "flags", "message"),
    [
        ("FD_USE_BLOCK_WISE_CUDA_GRAPH", {}, "FD_USE_BLOCK_WISE_CUDA_GRAPH=1"),
        ("FD_ENABLE_MODEL_LOAD_CACHE", {}, "FD_ENABLE_MODEL_LOAD_CACHE=1"),
        ("FD_NVFP4_LOAD_BLOCKSCALE_LEAVE", {}, "FD_NVFP4_LOAD_BLOCKSCALE_LEAVE=1"),
        (None, {"enable_eplb": True}, "--enable-eplb"),
        (None, {"use_internode_ll_two_stage": True}, "--use-internode-ll-two-stage"),
    ],
)
def test_settings_that_are_refused(cpu, tmp_path, monkeypatch, variable, flags, message):
    whole_model(SPLIT, tmp_path, "modelopt")
    if variable:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=f"cannot be used with {message}"):
        worker.load(tmp_path, **flags)


def through_nvfp4(matrix):
    return quantize(matrix).decode()


def as_paddle_format(folder):
    """Like ERNIE's own checkpoints: `[K, N]`, with merged matrices."""
    with altered(folder) as tensors:
        for name in [
            name for name in tensors if name.endswith(("q_proj.weight", "gate_proj.weight"))
        ]:
            merged = re.sub(r"q_proj", "qkv_proj", name).replace("gate_proj", "up_gate_proj")
            parts = modules_in(merged.removesuffix(".weight"))
            tensors[merged] = np.vstack([tensors.pop(f"{part}.weight") for part in parts])
        for name in list(tensors):
            array = tensors.pop(name)
            is_linear = name.endswith(("proj.weight", "gate.weight"))
            tensors[name.replace("model.", "ernie.")] = array.T if is_linear else array
    config = json.loads((folder / "config.json").read_text())
    del config["transformers_version"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("paddle_format", [False, True])
def test_quantizing_experts_on_load(device, tmp_path, paddle_format, ranks):
    name = "ernie4_5_moe_bf16"
    tensors = whole_model(name, tmp_path)
    if paddle_format:
        as_paddle_format(tmp_path)
    models = [worker.load(tmp_path, "nvfp4", tp=ranks, rank=rank) for rank in range(ranks)]
    assert models[0].fd_config.model_config.model_format == ("paddle" if paddle_format else "torch")
    assert not nvfp4_layers(models[0])
    check_linear_layers(models[0], tensors, 0, ranks)

    # ModelOpt quantized the shared expert too, so its part is exchanged for the exact one.
    _, expected = expected_of(name)
    x, stem = expected["x"], "model.layers.1.mlp.shared_experts"
    exact = [matrix_of(tensors, f"{stem}.{role}_proj") for role in ("gate", "up", "down")]

    def shared(gate, up, down):
        return reference.activate("silu", x @ gate.T, x @ up.T) @ down.T

    target = expected["out_nvfp4"] + shared(*exact) - shared(*map(through_nvfp4, exact))
    out = sum(floats(block_of(model, 1)(tensor(x, "bfloat16"), None)) for model in models)
    assert_close(tensor(out, "bfloat16"), target, "bfloat16", tolerance=BLOCK_TOLERANCE)


def test_quantizing_dense_layers_on_load(device, tmp_path):
    name = "ernie4_5_moe_bf16"
    tensors = whole_model(name, tmp_path)
    flag = {"quantization": "nvfp4", "quantize_dense": True, "ignore": ["*.0.self_attn.k_proj"]}
    model = worker.load(tmp_path, flag)
    exact = linear_layers(model).keys() - nvfp4_layers(model)
    assert exact == {"model.layers.0.self_attn.qkv_proj"}
    run_block([model], name, "out_nvfp4")
    for module in (module for layer in nvfp4_layers(model) for module in modules_in(layer)):
        tensors[f"{module}.weight"] = through_nvfp4(matrix_of(tensors, module))
    check_linear_layers(model, tensors)


def test_interleaved_q_k_and_v_on_load(cpu, tmp_path):
    """Models that FastDeploy takes from PaddleFormers have each group of heads together."""
    layers = importlib.import_module("fastdeploy.model_executor.models.paddleformers.base")
    if not hasattr(layers, "PaddleFormersQKVParallelLinear"):
        pytest.skip("FastDeploy 2.5 has no such layer")
    # Not a square q, whose axes that layer's loader mixes up.
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    whole_model("qwen3_moe_bf16", tmp_path, **sizes)
    whole = worker.configure(tmp_path, {"quantization": "nvfp4", "quantize_dense": True})
    layer = layers.PaddleFormersQKVParallelLinear(whole, "model.layers.0.self_attn.qkv_proj")
    rng, hidden, groups = np.random.default_rng(0), layer.hidden_size, []
    for shard, heads, gain in (("q", 4, 1), ("k", 2, 4), ("v", 2, 0.25)):
        matrix = rounded(gain * rng.normal(size=(heads * layer.head_dim, hidden)), "bfloat16")
        layer.weight.weight_loader(layer.weight, tensor(matrix, "bfloat16"), shard)
        groups.append(matrix.reshape(2, -1, hidden))
    layer.quant_method.process_weights_after_loading(layer)
    x = rounded(rng.normal(size=(3, hidden)), "bfloat16")
    expected = x @ np.concatenate(groups, 1).reshape(-1, hidden).T
    assert_close(layer(tensor(x, "bfloat16")), expected, "bfloat16")


def test_quantizing_a_transformers_5_checkpoint_on_load(cpu, tmp_path):
    tensors = whole_model("qwen3_moe_bf16", tmp_path, rope_parameters={"rope_theta": 1e6})
    model = worker.load(tmp_path, "nvfp4")
    assert model.fd_config.model_config.rope_theta == 1e6
    down = F.nvfp4_dequantize(block_of(model, 0).experts.nvfp4_packed.unpack()[2]).numpy()
    expected = through_nvfp4(matrix_of(tensors, "model.layers.0.mlp.experts.5.down_proj"))
    np.testing.assert_allclose(down[5], expected, rtol=1e-6)


def assert_holds_experts(model, number, matrices, rounding=quantize):
    """Each expert's bytes are those of its own float matrix."""
    stacks = block_of(model, number).experts.nvfp4_packed.unpack()
    for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
        for expert, held in enumerate(F.nvfp4_dequantize(stack).numpy()):
            source = matrix_of(matrices, f"model.layers.{number}.mlp.experts.{expert}.{role}_proj")
            np.testing.assert_array_equal(held, rounding(source).decode())


def test_searching_on_load(device, tmp_path):
    tensors = whole_model("ernie4_5_moe_bf16", tmp_path)
    flag = {"quantization": "nvfp4", "quantize_dense": True, "method": "search"}
    model = worker.load(tmp_path, flag)
    assert_holds_experts(model, 1, tensors, search)
    for module in (module for layer in nvfp4_layers(model) for module in modules_in(layer)):
        tensors[f"{module}.weight"] = search(matrix_of(tensors, module)).decode()
    check_linear_layers(model, tensors)


@pytest.mark.parametrize(
    ("flag", "block", "layout"),
    [
        ("nvfp4", (128, 128), None),
        ({"quantization": "nvfp4", "ignore": ["lm_head"]}, (48, 80), None),
        ("nvfp4", (16, 80), {"stack": "short", "fused": "gate_up_proj"}),
        (MIX, (128, 128), None),
    ],
)
def test_quantizing_block_fp8_on_load(device, tmp_path, flag, block, layout):
    whole_model("ernie4_5_moe_bf16", tmp_path)
    decoded = to_block_fp8(tmp_path, block)
    if layout:
        with altered(tmp_path) as tensors:
            relayout(tensors, **layout)
    model = worker.load(tmp_path, copy.copy(flag))
    assert not nvfp4_layers(model)
    assert_holds_experts(model, 1, decoded)
    check_linear_layers(model, decoded)


def test_a_draft_model_in_block_fp8_is_quantized_on_load_too(cpu, tmp_path):
    """FastDeploy copies the main model's config for it, and changes the folder."""
    for folder in ("main", "draft"):
        whole_model("ernie4_5_moe_bf16", tmp_path / folder)
    decoded, whole = to_block_fp8(tmp_path / "draft"), worker.configure(tmp_path / "main", "nvfp4")
    whole.model_config.model = str(tmp_path / "draft")
    assert_holds_experts(worker.build(whole), 1, decoded)


def test_block_fp8_in_a_folder_per_rank_is_refused(cpu, tmp_path):
    whole_model("qwen3_moe_bf16", tmp_path)
    to_block_fp8(tmp_path)
    (tmp_path / "rank0").mkdir()
    with pytest.raises(CheckpointError, match="it is FP8 in a folder per rank"):
        worker.configure(tmp_path, "nvfp4")


def test_the_output_of_quantize(device, tmp_path):
    name = "ernie4_5_moe_bf16"
    whole_model(name, tmp_path / "floats")
    quantize_checkpoint(tmp_path / "floats", tmp_path / "nvfp4")
    tensors, model = all_tensors(tmp_path / "nvfp4"), worker.load(tmp_path / "nvfp4")
    assert nvfp4_layers(model) == {name for name in linear_layers(model) if "shared" in name}
    check_linear_layers(model, tensors)
    x, block, prefix = expected_of(name)[1]["x"], block_of(model, 1), "model.layers.1.mlp"
    bias = tensors[f"{prefix}.moe_statics.e_score_correction_bias"]
    ids, scores = reference.route(
        x @ matrix_of(tensors, f"{prefix}.gate").T, 2, "softmax", bias, 1, 1
    )
    routed = reference.moe(x, experts_of(tensors, prefix, 4), ids, scores / scores.sum(1)[:, None])
    assert_close(block.experts(tensor(x, "bfloat16"), block.gate), routed, "bfloat16")


@pytest.mark.parametrize("paddle_format", [False, True])
def test_mix_quant_quantizes_on_load(device, tmp_path, paddle_format):
    name = "ernie4_5_moe_bf16"
    whole_model(name, tmp_path)
    if paddle_format:
        as_paddle_format(tmp_path)
    mixed, plain = worker.load(tmp_path, MIX.copy()), worker.load(tmp_path, "nvfp4")
    assert not nvfp4_layers(mixed)
    x = tensor(expected_of(name)[1]["x"], "bfloat16")
    np.testing.assert_array_equal(*(floats(block_of(m, 1)(x, None)) for m in (mixed, plain)))


def test_mix_quant_with_nvfp4_dense_layers(device, tmp_path):
    whole_model(name := "ernie4_5_moe_bf16", tmp_path)
    model = worker.load(tmp_path, MIX | {"dense_quant_type": "nvfp4"})
    assert nvfp4_layers(model) == linear_layers(model).keys()
    run_block([model], name, "out_nvfp4")


@pytest.mark.parametrize(("name", "kind"), [(GLM, "nvfp4"), (DEEPSEEK, "modelopt_fp4")])
def test_mix_quant_keeps_what_a_checkpoint_has_as_nvfp4(device, tmp_path, name, kind):
    tensors = whole_model(name, tmp_path)
    flag = MIX | {"moe_quant_type": kind, "kv_cache_quant_type": "block_wise_fp8"}
    model = worker.load(tmp_path, flag)
    caches = {getattr(layer, "cache_quant_type_str", None) for layer in model.sublayers()}
    assert caches == {None, "block_wise_fp8"}
    assert nvfp4_layers(model) == {layer for layer in linear_layers(model) if ".mlp." in layer}
    run_block([model], name)
    check_linear_layers(model, tensors)


@pytest.mark.parametrize("name", [SPLIT, "qwen3_moe_bf16"])
def test_mix_quant_gives_fastdeploys_fp8_method_floats(cpu, tmp_path, name):
    whole_model(name, tmp_path)
    whole = worker.configure(tmp_path, MIX | {"dense_quant_type": "block_wise_fp8"})
    layer = ReplicatedLinear(whole, "model.layers.0.self_attn.o_proj", 128, 128)
    assert type(layer.quant_method).__name__ == "BlockWiseFP8LinearMethod"
    assert layer.weight.dtype == paddle.bfloat16  # until it has been loaded, and is quantized


def test_mix_quant_names_a_missing_tensor(cpu, tmp_path):
    whole_model("qwen3_moe_bf16", tmp_path)
    with altered(tmp_path) as tensors:
        del tensors["model.layers.0.mlp.experts.5.up_proj.weight"]
    with pytest.raises(CheckpointError, match=r"lacks weight of .*experts \(expert 5, up\)$"):
        worker.load(tmp_path, MIX.copy())


@pytest.mark.parametrize(
    ("attention", "settings", "message"),
    [
        ("bf16", {"moe_quant_type": "modelopt_fp4"}, "modelopt_fp4 needs an NVFP4 checkpoint"),
        ("fp8", {}, r"_proj.weight is F8_E4M3, but mix_quant with nvfp4 needs a 16-bit"),
        ("bf16", {"kv_cache_quant_type": "float8_e4m3fn"}, "no scales for the quantized KV cache"),
    ],
)
def test_mixes_that_are_refused(cpu, tmp_path, attention, settings, message):
    whole_model("qwen3_moe_bf16", tmp_path, attention)
    with pytest.raises(ValueError, match=message):
        worker.load(tmp_path, MIX | settings)


def test_other_mixes_are_left_alone():
    settings = {"moe_quant_type": "wint4", "dense_quant_type": "wint8", "is_quantized": True}
    config = quantization.get_quantization_config("mix_quant").from_config(settings)
    assert not config.is_checkpoint_bf16
    assert type(config.get_quant_method(SimpleNamespace())).__name__.endswith("OnlyLinearMethod")


def test_other_checkpoints_are_left_alone(cpu, tmp_path):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ["lm_head"]}
    whole_model("qwen3_moe_bf16", tmp_path, "fp8", quantization_config=fp8)
    config = worker.config.ModelConfig({"model": str(tmp_path)})
    assert config.quantization_config == fp8
    assert not hasattr(config, "num_experts")
    iterator = load_weight_utils.get_weight_iterator
    assert iterator(str(tmp_path)).gi_code is iterator.__wrapped__(str(tmp_path)).gi_code


def test_other_methods_are_left_alone():
    assert quantization.get_quantization_config("modelopt_fp4") is NVFP4Config
    assert quantization.get_quantization_config("wint8").__name__ == "WINT8Config"
    with pytest.raises(ValueError, match="Invalid quantization method"):
        quantization.get_quantization_config("nvfp5")
    mixed = sys.modules[f"{quantization.__name__}.mix_quant"]
    assert mixed.get_quantization_config("modelopt_fp4") is NVFP4Config


def test_wrappers_check_what_they_wrap(monkeypatch):
    installed = quantization.get_quantization_config
    wrappers.install(NVFP4Config)
    assert quantization.get_quantization_config is installed
    monkeypatch.setattr(load_weight_utils, "get_weight_iterator", lambda files: files)
    with pytest.raises(RuntimeError, match=r"get_weight_iterator\(model_path\).*have changed"):
        wrappers.install(NVFP4Config)
    monkeypatch.delattr(load_weight_utils, "get_weight_iterator")
    with pytest.raises(RuntimeError, match="no attribute 'get_weight_iterator'"):
        wrappers.install(NVFP4Config)


@pytest.mark.parametrize("name", ["apply", "apply_tp", "apply_ep_prefill", "apply_ep_decode"])
def test_signatures(name):
    theirs, ours = (
        list(inspect.signature(getattr(cls, name)).parameters)
        for cls in (MoEMethodBase, NVFP4MoEMethod)
    )
    assert [parameter for parameter in ours if parameter in theirs] == theirs


def expert_parallel(folder, ranks, phase):
    """Each rank's block, with room for 32 tokens."""
    whole_model(DEEPSEEK, folder, num_max_dispatch_tokens_per_rank=32, moe_layer_start_index=1)
    models = [worker.load(folder, ep=ranks, rank=rank) for rank in range(ranks)]
    for model in models:
        model.fd_config.model_config.moe_phase.phase = phase
    return [block_of(model, 1) for model in models]


@pytest.mark.parametrize(("phase", "padding"), [("prefill", 0), ("prefill", 7), ("decode", 0)])
def test_expert_parallel(device, tmp_path, monkeypatch, phase, padding):
    blocks = expert_parallel(tmp_path, 4, phase)
    monkeypatch.setattr(Buffer, "padding", padding)
    monkeypatch.setattr(Buffer, "cleanings", 0)
    yields = []
    overlap = SimpleNamespace(let_another_thread_run=lambda: yields.append(Buffer.rank))
    monkeypatch.setitem(sys.modules, "fastdeploy.worker.tbo", overlap)
    expected = expected_of(DEEPSEEK)[1]
    # An idle rank. Then a single token, which leaves ranks with nothing to receive.
    for shares in ([(0, 5), (5, 5), (5, 6), (6, 16)], [(0, 0), (0, 0), (3, 4), (0, 0)]):
        inputs = [tensor(expected["x"][slice(*share)], "bfloat16") for share in shares]
        calls = [partial(b.experts, x, b.gate) for b, x in zip(blocks, inputs, strict=True)]
        for out, share in zip(Buffer.together(calls, 4), shares, strict=True):
            target = expected["routed_out"][slice(*share)]
            assert out.shape == list(target.shape)
            if len(target):
                assert_close(out, target, "bfloat16")
    steps = 2 * 3 * 4
    assert (Buffer.cleanings, len(yields)) == (steps, 2 * steps if phase == "prefill" else 0)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_expert_parallel_hook_and_shared_experts(device, tmp_path, phase):
    blocks, expected, seen = expert_parallel(tmp_path, 4, phase), expected_of(DEEPSEEK)[1], []
    x = tensor(expected["x"][:16], "bfloat16")

    def call(block):
        return block.experts.quant_method.apply(
            block.experts,
            x,
            block.gate,
            topk_ids_hookfunc=lambda topk_ids: seen.append(topk_ids.numpy()),
            shared_experts=block.shared_experts,
        )

    for out in Buffer.together([partial(call, block) for block in blocks], 4):
        assert_close(out, expected["out"][:16], "bfloat16", tolerance=BLOCK_TOLERANCE)
    np.testing.assert_array_equal(np.sort(seen[-1]), expected["topk_ids"][:16])


@pytest.mark.parametrize("value", [None, "0", "1", "2"])
def test_deterministic_mode_is_read_as_fastdeploy_reads_it(cpu, tmp_path, monkeypatch, value):
    monkeypatch.delenv("FD_DETERMINISTIC_MODE", raising=False)
    if value is not None:
        monkeypatch.setenv("FD_DETERMINISTIC_MODE", value)
    whole_model(DEEPSEEK, tmp_path)
    with every_call_asks(envs.FD_DETERMINISTIC_MODE) as operators:
        run_block([worker.load(tmp_path)], DEEPSEEK)
    assert operators == {"fused_moe", "gemm"}


@pytest.mark.parametrize(
    ("phase", "name"), [("prefill", "fused_moe"), ("decode", "fused_moe_masked")]
)
def test_deterministic_mode_under_deep_ep(cpu, tmp_path, monkeypatch, phase, name):
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", "1")
    blocks, expected = expert_parallel(tmp_path, 4, phase), expected_of(DEEPSEEK)[1]
    x = tensor(expected["x"][:4], "bfloat16")
    with every_call_asks(True) as operators:
        for out in Buffer.together([partial(b.experts, x, b.gate) for b in blocks], 4):
            assert_close(out, expected["routed_out"][:4], "bfloat16")
    assert operators == {name}


def stand_in_gate(block):
    """FastDeploy's is one of Paddle's own operators, which not every runtime can capture."""
    weight = tensor(np.ascontiguousarray(floats(block.gate.weight).T))
    return lambda x: F.router_logits(x, weight)


ON_LOAD_IN_W4A8 = {"quantization": "nvfp4", "quantize_dense": True, "precision": "w4a8"}


@pytest.mark.parametrize(
    ("name", "flag", "ranks"),
    [
        (DEEPSEEK, None, 2),
        (DEEPSEEK, MIX, 1),
        (DEEPSEEK, ON_LOAD_IN_W4A8, 1),
        ("gpt_oss_modelopt", None, 1),
        ("ernie4_5_moe_bf16", ON_LOAD_IN_W4A8, 2),
    ],
)
def test_w4a8(w4a8_device, tmp_path, monkeypatch, console, name, flag, ranks):
    if flag is not ON_LOAD_IN_W4A8:
        monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_PRECISION", "w4a8")
    whole_model(name, tmp_path)
    models = [worker.load(tmp_path, flag, tp=ranks, rank=rank) for rank in range(ranks)]
    assert "as NVFP4 (W4A8)" in console[-1]
    number, expected = expected_of(name)
    out = sum(floats(block_of(m, number)(tensor(expected["x"], "bfloat16"), None)) for m in models)
    assert 0.02 < relative_error(out, expected.get("out_nvfp4", expected["out"])) < PROMISE


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_w4a8_under_deep_ep(w4a8_device, tmp_path, monkeypatch, phase):
    monkeypatch.setenv("PADDLE_MOE_OPS_SERVE_PRECISION", "w4a8")
    blocks, expected = expert_parallel(tmp_path, 2, phase), expected_of(DEEPSEEK)[1]
    x = tensor(expected["x"][:16], "bfloat16")
    for out in Buffer.together([partial(b.experts, x, b.gate) for b in blocks], 8):
        assert 0.02 < relative_error(floats(out), expected["routed_out"][:16]) < PROMISE


def test_gpu_graph_of_a_tensor_parallel_rank(gpu, tmp_path):
    tensors = whole_model(DEEPSEEK, tmp_path)
    expected, total = expected_of(DEEPSEEK)[1], 0
    for rank in range(2):
        block = block_of(worker.load(tmp_path, tp=2, rank=rank), 1)
        x, gate = tensor(np.zeros_like(expected["x"]), "bfloat16"), stand_in_gate(block)

        def work(block=block, x=x, gate=gate):
            return block.experts(x, gate), block.shared_experts.up_gate_proj(x)

        with captured(work) as replay:
            overwrite(x, tensor(expected["x"], "bfloat16"))
            routed, projected = replay()
            total += floats(routed)
            modules = modules_in("model.layers.1.mlp.shared_experts.up_gate_proj")
            matrix = np.vstack([np.split(matrix_of(tensors, m), 2)[rank] for m in modules])
            assert_close(projected, expected["x"] @ matrix.T, "bfloat16")
    assert_close(tensor(total, "bfloat16"), expected["routed_out"], "bfloat16")


class Stop(Exception):
    """Ends a stretch of work, and carries its result."""


def until_stopped(work):
    with pytest.raises(Stop) as stop:
        work()
    return stop.value.args[0]


def stop_at_hook(topk_ids):
    raise Stop(topk_ids)


def test_gpu_graphs_of_decode(gpu, tmp_path, monkeypatch):
    """From the input to the hook, and from the dispatch to the combine."""
    block, expected = expert_parallel(tmp_path, 4, "decode")[1], expected_of(DEEPSEEK)[1]
    layer, gate = block.experts, stand_in_gate(block)
    x = tensor(np.zeros_like(expected["x"]), "bfloat16")
    step = partial(layer.quant_method.apply, layer, x, gate)
    with captured(partial(until_stopped, partial(step, stop_at_hook))) as replay:
        overwrite(x, tensor(expected["x"], "bfloat16"))
        np.testing.assert_array_equal(np.sort(replay().numpy()), expected["topk_ids"])

    def combine(_, out, *__, **___):
        raise Stop(out)

    rows, counts = tensor(np.zeros((4, 128, 256)), "bfloat16"), tensor(np.zeros(4, np.int32))
    received = rows, counts, (None,) * 4, None, None
    monkeypatch.setattr(Buffer, "low_latency_dispatch", lambda *_, **__: received)
    monkeypatch.setattr(Buffer, "low_latency_combine", combine)
    # Between the two stretches lies a cast by Paddle, for DeepEP, whose result is not used here.
    monkeypatch.setattr(paddle.Tensor, "astype", lambda self, _: self)
    experts = experts_of(all_tensors(tmp_path), "model.layers.1.mlp", 16)
    rng = np.random.default_rng(3)
    with captured(partial(until_stopped, step)) as replay:
        for sizes in ([3, 0, 128, 17], [0, 1, 0, 64]):
            used = reference.mask(sizes, 128)
            data = rounded(
                np.where(used[..., None], rng.normal(size=rows.shape), np.nan), "bfloat16"
            )
            overwrite(rows, tensor(data, "bfloat16"))
            overwrite(counts, tensor(np.array(sizes, np.int32)))
            target = reference.masked(lambda r, e: reference.expert(r, experts, 4 + e), data, sizes)
            assert_close(replay(), target, "bfloat16", used)


TRANSPORT = "PADDLE_MOE_OPS_SERVE_EP_TRANSPORT"


@pytest.fixture
def peers(monkeypatch):
    """Asks for peer memory, and lists its stand-ins. Each gives its own experts' part of a sum."""
    made = []

    class StandIn:
        def __init__(self, group, num_experts, *, transport):
            self.group, self.num_experts, self.transport = group, num_experts, transport
            self.calls = []
            made.append(self)

        def prefill(self, *operands, **options):
            return self._run("prefill", operands, options)

        def decode(self, *operands, capacity, **options):
            return self._run(capacity, operands, options)

        def _run(self, call, operands, options):
            self.calls.append(call)
            first = self.group.rank * self.num_experts // self.group.nranks
            return F.fused_moe(*operands, expert_offset=first, **options)

    monkeypatch.setenv(TRANSPORT, "peer_memory")
    monkeypatch.setattr(peer_memory, "ExpertParallel", StandIn)
    return made


@pytest.mark.parametrize("value", [None, "", "deep_ep"])
def test_deep_ep_is_the_default_transport(cpu, tmp_path, monkeypatch, peers, console, value):
    monkeypatch.delenv(TRANSPORT) if value is None else monkeypatch.setenv(TRANSPORT, value)
    whole_model(SPLIT, tmp_path)
    assert block_of(worker.load(tmp_path, ep=2), 0).experts.quant_method.ep_decoder_runner
    assert not peers
    assert console[-1].endswith("expert parallelism on 2 ranks, with the transport deep_ep")


def test_peer_memory_leaves_tensor_parallelism_alone(cpu, tmp_path, monkeypatch, peers, console):
    monkeypatch.setenv("USE_TBO", "1")
    whole_model(SPLIT, tmp_path)
    run_block([worker.load(tmp_path, tp=2, rank=rank) for rank in range(2)], SPLIT)
    assert not peers
    assert "transport" not in str(console)


@pytest.mark.parametrize(
    ("role", "calls"), [("mixed", ["prefill", 128]), ("prefill", ["prefill"]), ("decode", [128])]
)
def test_peer_memory_in_each_role(cpu, tmp_path, monkeypatch, peers, console, role, calls):
    monkeypatch.setattr(MoEMethodBase, "init_ep", lambda *_: pytest.fail("DeepEP was set up"))
    whole_model(DEEPSEEK, tmp_path)
    flags = {"ep": 2, "splitwise_role": role, "max_num_seqs": 128}
    models = [worker.load(tmp_path, rank=rank, **flags) for rank in range(2)]
    assert console[-1].endswith("expert parallelism on 2 ranks, with the transport peer_memory")
    blocks, expected = [block_of(model, 1) for model in models], expected_of(DEEPSEEK)[1]
    x = tensor(expected["x"], "bfloat16")
    for step in range(len(calls)):
        for model in models if step else ():
            model.fd_config.model_config.moe_phase.phase = "decode"
        out = sum(floats(block.experts(x, block.gate)) for block in blocks)
        assert_close(tensor(out, "bfloat16"), expected["routed_out"], "bfloat16")
    for model, peer in zip(models, peers, strict=True):
        assert peer.group is model.fd_config.parallel_config.ep_group
        assert (peer.num_experts, peer.transport, peer.calls) == (16, "peer_memory", calls)


@pytest.mark.parametrize(
    ("dispatch", "sequences", "drafts", "capacity"),
    [(48, 8, 0, 48), (128, 200, 0, 200), (128, 64, 2, 192)],
)
def test_peer_memory_has_room_for_a_full_batch(
    cpu, tmp_path, peers, dispatch, sequences, drafts, capacity
):
    """On an idle rank, which must bring the same capacity as the others."""
    whole_model(SPLIT, tmp_path)
    whole = worker.configure(tmp_path, ep=2, splitwise_role="decode", max_num_seqs=sequences)
    whole.model_config.num_max_dispatch_tokens_per_rank = dispatch  # as 2.6 leaves it
    if drafts:
        whole.speculative_config.method = "ngram"
        whole.speculative_config.num_speculative_tokens = drafts
    worker.build(whole).empty_input_forward(None)
    assert [peer.calls for peer in peers] == [[capacity]]


def test_ernie_vl_over_peer_memory(cpu, tmp_path, peers, without_encoders):
    """The `expert_id_offset` of its image experts counts the text experts too."""
    without_encoders("ernie4_5_vl.ernie4_5_vl_moe", "Ernie4_5_VLMoeForConditionalGeneration")
    published = {"model_type": "ernie4_5_moe_vl", "moe_num_experts": [4, 4], "im_patch_id": 5}
    whole_model(name := "ernie4_5_vl_moe_modelopt", tmp_path, moe_layer_start_index=0, **published)
    blocks = [block_of(worker.load(tmp_path, ep=2, rank=rank), 0) for rank in range(2)]
    expected = expected_of(name)[1]
    x = tensor(expected["x"], "bfloat16")
    out = sum(floats(b.image_fused_moe(x, None)) for b in blocks)
    out = tensor(out + floats(blocks[0].shared_experts(x)), "bfloat16")
    assert_close(out, expected["image_out"], "bfloat16", tolerance=BLOCK_TOLERANCE)


@pytest.mark.parametrize(
    ("variable", "flags", "message"),
    [
        ("USE_TBO", {}, "USE_TBO=1"),
        (None, {"use_cudagraph": True, "cudagraph_only_prefill": True}, "cudagraph_only_prefill"),
        (None, {"enable_chunked_moe": True}, "--enable-chunked-moe"),
        (None, {"redundant_experts_num": 2}, "redundant_experts_num above 0"),
        (None, {"ep": 3}, "8 experts on 3 ranks"),
    ],
)
def test_what_peer_memory_refuses(cpu, tmp_path, monkeypatch, peers, variable, flags, message):
    whole_model(SPLIT, tmp_path)
    if variable:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=f"{TRANSPORT}=peer_memory cannot be used with {message}"):
        worker.load(tmp_path, **{"ep": 2} | flags)
    assert not peers


def test_peer_memory_beside_deep_ep(cpu, tmp_path, peers):
    glm_with_a_16_bit_draft(tmp_path)
    with pytest.raises(ValueError, match=r"with model.layers.2.mlp.experts, which is not NVFP4"):
        draft_of_glm(worker.load(tmp_path, ep=2))
    draft = draft_of_glm(worker.load(tmp_path, ep=2, splitwise_role="decode"))
    assert draft.mlp.experts.quant_method.ep_decoder_runner


def test_peer_memory_is_refused_on_the_cpu(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv(TRANSPORT, "peer_memory")
    whole_model(SPLIT, tmp_path)
    whole = worker.configure(tmp_path, ep=2)
    whole.parallel_config.ep_group = Group(0, 0, [0])
    with pytest.raises(ValueError, match=f"{TRANSPORT}=peer_memory cannot start: .* needs a GPU"):
        worker.build(whole)


def test_gpu_peer_memory(gpu, tmp_path, monkeypatch):
    """A group of one rank, for which FastDeploy would not call `init_ep` or these methods."""
    monkeypatch.setenv(TRANSPORT, "peer_memory")
    tensors, golden = whole_model(DEEPSEEK, tmp_path), expected_of(DEEPSEEK)[1]
    block = block_of(worker.load(tmp_path), 1)
    layer, method, gate = block.experts, block.experts.quant_method, stand_in_gate(block)
    group = layer.fd_config.parallel_config.ep_group = Group(0, 0, [0])
    with paddle.LazyGuard():  # under which FastDeploy builds its layers
        method.init_ep(layer)
    assert method.transport == "peer_memory"
    experts = experts_of(tensors, "model.layers.1.mlp", 16)
    expected = reference.moe(golden["x"], experts, golden["topk_ids"], golden["topk_weights"])
    given, x = tensor(golden["x"], "bfloat16"), tensor(np.zeros_like(golden["x"]), "bfloat16")
    for apply in (method.apply_ep_prefill, method.apply_ep_decode):
        assert_close(apply(layer, given, gate), expected, "bfloat16")
        assert apply(layer, tensor(golden["x"][:0], "bfloat16"), gate).shape == [0, 256]
    with captured(partial(method.apply_ep_decode, layer, x, gate)) as replay:
        overwrite(x, given)
        assert_close(replay(), expected, "bfloat16")
    close_peer_memory(group)


GPT_OSS, TAKE_MXFP4 = "gpt_oss_mxfp4", "PADDLE_MOE_OPS_SERVE_MXFP4"
each_gpt_oss = pytest.mark.parametrize("name", [GPT_OSS, "gpt_oss_modelopt"])


@pytest.fixture
def gpt_oss(tmp_path, monkeypatch):
    """Writes the model to `tmp_path`. In MXFP4 its config has no dtype, as published."""

    def write(name, attention="bf16", **settings):
        tensors = whole_model(name, tmp_path, attention, **settings)
        if name == GPT_OSS:
            monkeypatch.setenv(TAKE_MXFP4, "1")
            config = json.loads((tmp_path / "config.json").read_text())
            del config["dtype"]
            config["quantization_config"]["modules_to_not_convert"] = ["model.layers.*.self_attn"]
            (tmp_path / "config.json").write_text(json.dumps(config))
        return tensors

    return write


@pytest.mark.parametrize(
    ("name", "attention"), [(GPT_OSS, "bf16"), ("gpt_oss_modelopt", "modelopt")]
)
def test_gpt_oss(device, tmp_path, gpt_oss, console, name, attention):
    tensors = gpt_oss(name, attention)
    model = worker.load(tmp_path)
    run_block([model], name)
    check_linear_layers(model, tensors)
    held = dict(block_of(model, 0).experts.named_parameters())
    assert held and all(key.startswith("nvfp4_packed") for key in held)
    assert f"1 MoE layers and {2 * (attention != 'bf16')} linear layers" in console[-1]


@each_gpt_oss
def test_gpt_oss_under_tensor_parallelism(device, tmp_path, gpt_oss, name):
    gpt_oss(name)
    run_block([worker.load(tmp_path, tp=2, rank=rank) for rank in range(2)], name)


def test_gpt_oss_in_shares_that_are_unequal_and_cut_its_blocks(device, tmp_path, gpt_oss):
    """As 8 ranks make of its 2880 channels."""
    gpt_oss(GPT_OSS, num_attention_heads=3, num_key_value_heads=3, vocab_size=192)
    models = [worker.load(tmp_path, tp=3, rank=rank) for rank in range(3)]
    assert [block_of(m, 0).experts.nvfp4_packed.intermediate_size for m in models] == [32, 16, 16]
    run_block(models, GPT_OSS)


@each_gpt_oss
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_gpt_oss_under_expert_parallelism(device, tmp_path, gpt_oss, name, phase):
    gpt_oss(name, num_max_dispatch_tokens_per_rank=16)
    models = [worker.load(tmp_path, ep=2, rank=rank) for rank in range(2)]
    expected = expected_of(name)[1]
    for model in models:
        model.fd_config.model_config.moe_phase.phase = phase
        assert block_of(model, 0).experts.nvfp4_packed.num_experts == 4
    for cut in (5, 0):  # the second leaves a rank idle
        inputs = [tensor(x, "bfloat16") for x in np.split(expected["x"], [cut])]
        calls = [partial(block_of(m, 0), x, None) for m, x in zip(models, inputs, strict=True)]
        out = np.concatenate([floats(out) for out in Buffer.together(calls, 4)])
        assert_close(tensor(out, "bfloat16"), expected["out"], "bfloat16")


@pytest.mark.parametrize(
    ("name", "flag", "key"), [("gpt_oss_bf16", "nvfp4", "out_nvfp4"), (GPT_OSS, MIX, "out")]
)
def test_gpt_oss_with_a_flag(device, tmp_path, gpt_oss, name, flag, key):
    gpt_oss(name)
    run_block([worker.load(tmp_path, flag)], name, key)


@pytest.mark.parametrize("truncate", [False, True])
def test_gpt_oss_yarn_heeds_truncate(cpu, tmp_path, gpt_oss, truncate):
    rope = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "truncate": truncate}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
    gpt_oss(GPT_OSS)
    edit(tmp_path / "config.json", head_dim=64, rope_parameters=rope)
    config, position = worker.config.ModelConfig({"model": str(tmp_path)}), 4000
    table = rotary_embedding.get_rope(64, 150000.0, paddle.to_tensor([[position]]), config)

    # The YaRN paper's ramp, between the pairs that turn 32 times and once in 4096 tokens.
    ends = 32 * np.log(4096 / (2 * np.pi * np.array([32, 1]))) / np.log(150000)
    ends = [np.floor(ends[0]), np.ceil(ends[1])] if truncate else ends
    pairs = np.arange(32)
    angles = position * 150000 ** (-pairs / 32) * np.interp(pairs, ends, [1, 1 / 32])
    expected = (1 + 0.1 * np.log(32)) * np.stack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(table.numpy().reshape(2, 64)[:, :32], expected, atol=5e-3)


def test_gpt_oss_experts_can_be_ignored(cpu, tmp_path, gpt_oss):
    gpt_oss("gpt_oss_bf16")
    experts = block_of(worker.load(tmp_path, "nvfp4"), 0).experts
    for pattern, is_ours in {"model.layers.0.mlp.experts": False, "*.self_attn": True}.items():
        config = NVFP4Config(quantize_on_load=True, exclude_modules=[pattern])
        assert config.is_nvfp4(experts) == is_ours


@pytest.mark.parametrize("value", [None, "0", "yes"])
def test_mxfp4_is_left_to_fastdeploy_unless_it_is_asked_for(
    cpu, tmp_path, gpt_oss, monkeypatch, value
):
    gpt_oss(GPT_OSS)
    monkeypatch.setenv(TAKE_MXFP4, value) if value else monkeypatch.delenv(TAKE_MXFP4)
    if value == "yes":
        with pytest.raises(ValueError, match=f"{TAKE_MXFP4} must be 0 or 1, but is 'yes'"):
            worker.configure(tmp_path)
    else:
        model_config = worker.config.ModelConfig({"model": str(tmp_path)})
        assert model_config.quantization_config["quant_method"] == "mxfp4"


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("down_proj_scales", "down_proj_scales is missing"),
        ("gate_up_proj_blocks", "gate_up_proj_blocks is missing"),
        ("gate_up_proj_bias", "gate_up_proj_bias is missing"),
    ],
)
def test_a_tensor_missing_from_gpt_oss_is_named(cpu, tmp_path, gpt_oss, lost, message):
    gpt_oss(GPT_OSS)
    with altered(tmp_path) as tensors:
        del tensors[f"model.layers.0.mlp.experts.{lost}"]
    with pytest.raises(CheckpointError, match=message):
        worker.load(tmp_path)


def test_gpt_oss_that_cannot_be_served(cpu, tmp_path, gpt_oss):
    gpt_oss("gpt_oss_modelopt", num_attention_heads=4, num_key_value_heads=4)
    with pytest.raises(ValueError, match="only 2 blocks of 16 channels for 4 ranks"):
        worker.load(tmp_path, tp=4)
    with pytest.raises(ValueError, match="3 ranks cannot share 8 experts"):
        worker.load(tmp_path, ep=3)
    (tmp_path / "rank0").mkdir()
    with pytest.raises(CheckpointError, match="cannot come from a folder per rank"):
        worker.load(tmp_path)
    (tmp_path / "rank0").rmdir()
    gpt_oss("gpt_oss_bf16", "modelopt")
    with pytest.raises(CheckpointError, match="experts is a 16-bit stack"):
        worker.load(tmp_path)
