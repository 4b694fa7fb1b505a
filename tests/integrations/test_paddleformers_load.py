"""`load_model`, against transformers' logits and tokens for the tiny models of data/models."""

import gc
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from files import WEIGHTS, all_tensors, altered, edit, write_tensors
from invariance import every_call_asks
from paddleformers_models import MODELS, NEEDS_PADDLEFORMERS, load, logits, model_class
from reference_fp8 import to_block_fp8
from reference_quantizer import quantize
from tensors import HALF_TYPES, floats, relative_error, rounded, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.nn import load_model

pytestmark = NEEDS_PADDLEFORMERS
NAMES = sorted(folder.name for folder in MODELS.iterdir())
each_model = pytest.mark.parametrize("name", NAMES)
each_family = pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("bf16")])
QWEN, DEEPSEEK, ERNIE = "qwen3_moe_bf16", "deepseek_v3_bf16", "ernie4_5_moe_bf16"
ATTENTION = "model.layers.0.self_attn"


def loaded(name, source=None, **options):
    return load_model(model_class(name.rpartition("_")[0]), source or MODELS / name, **options)


def expected_of(name):
    return np.load(MODELS / name / "expected.npz")


def assert_equals_transformers(model, name):
    expected = expected_of(name)
    assert relative_error(logits(model, expected["tokens"]), expected["logits"]) < 2e-5


def generated(model, tokens, count=6, **options):
    return model.generate(tensor(tokens), max_new_tokens=count, **options)[0].numpy()


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(MODELS / name, tmp_path / "copy")


@each_model
def test_logits_and_tokens_equal_transformers(name):
    model, expected = loaded(name), expected_of(name)
    assert isinstance(model, model_class(name.rpartition("_")[0]))
    assert not any(layer.training for layer in model.sublayers(include_self=True))
    assert_equals_transformers(model, name)
    np.testing.assert_array_equal(generated(model, expected["tokens"]), expected["generated"])


def test_block_fp8_gives_the_model_of_its_decoded_weights(copy, tmp_path):
    decoded = to_block_fp8(source := copy(DEEPSEEK), (24, 20))
    plain = shutil.copytree(MODELS / DEEPSEEK, tmp_path / "plain")
    write_tensors(plain / WEIGHTS, decoded)
    models = [loaded(DEEPSEEK, folder, method="search") for folder in (source, plain)]
    np.testing.assert_array_equal(*(logits(m, expected_of(DEEPSEEK)["tokens"]) for m in models))


@each_family
def test_decoding_uses_the_cache_and_masks_padding(name):
    model, expected, lengths = loaded(name), expected_of(name), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    padded = np.pad(expected["tokens"][:1], ((0, 0), (2, 0)))
    actual = generated(model, padded, 3, attention_mask=tensor((padded != 0).astype(np.int64)))
    np.testing.assert_array_equal(actual, expected["generated"][:1, :3])
    assert lengths == [11, 1, 1]
    first = logits(model, expected["tokens"][:, :1])
    assert relative_error(first, expected["logits"][:, :1]) < 2e-5


@each_family
def test_on_a_gpu(gpu, name):
    """By the median, since 16 bits may send a token to another expert."""
    model, expected = loaded(name), expected_of(name)
    errors = np.linalg.norm(logits(model, expected["tokens"]) - expected["logits"], axis=-1)
    assert np.median(errors / np.linalg.norm(expected["logits"], axis=-1)) < 0.05
    assert generated(model, expected["tokens"], 2).shape == (2, 2)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_16_bit_parameters(dtype, tmp_path):
    """Paddle cannot run such a model on the CPU."""
    model, exact = loaded("qwen3_moe_modelopt", dtype=dtype), loaded("qwen3_moe_modelopt")
    assert paddle.get_default_dtype() == "float32"
    model.save_pretrained(tmp_path)
    again = loaded("qwen3_moe_modelopt", tmp_path)
    for mine, back, wide in zip(*(m.parameters() for m in (model, again, exact)), strict=True):
        assert mine.dtype == getattr(paddle, dtype)
        np.testing.assert_array_equal(floats(mine), rounded(wide.numpy(), dtype))
        np.testing.assert_array_equal(floats(back), floats(mine))


def test_tables_of_several_bands(monkeypatch):
    monkeypatch.setattr("paddle_moe_ops._integrations.paddleformers.dense_loader._BAND", 7 * 32)
    assert_equals_transformers(loaded(QWEN), QWEN)


def test_options_reach_the_blocks():
    model = loaded(QWEN, Checkpoint(MODELS / QWEN), batch_invariant=True)
    with every_call_asks(True):
        logits(model)
    with pytest.raises(TypeError, match="no_such_option"):
        loaded(QWEN, no_such_option=1)
    with pytest.raises(ValueError, match=r"dtype must be .* float32 on cpu, but is 'int8'"):
        loaded(QWEN, dtype="int8")


def test_a_dropped_model_frees_its_weights_at_once():
    model = loaded(DEEPSEEK)
    weights = [weakref.ref(model.lm_head.weight), weakref.ref(model.model.layers[1].mlp)]
    gc.disable()
    try:
        del model
        assert [weight() for weight in weights] == [None, None]
    finally:
        gc.enable()


def test_the_peak_is_under_the_model_and_two_float_layers():
    """The experts are five float layers, and the embedding is two, in several bands."""
    sizes = ["--sizes", "16", "512", "256", "--layers", "6", "--vocabulary", "30000"]
    command = [sys.executable, Path(__file__).with_name("measure_model.py"), *sizes]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    assert 0 < json.loads(done.stdout.splitlines()[-1])["excess_in_layers"] <= 2


# ---- Other spellings of the same models


def test_the_config_of_transformers_4(copy):
    folder = copy(QWEN)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "sliding_window": 2}
    config |= {"rope_scaling": {"type": rope.pop("rope_type")} | rope}
    config |= {"num_experts": config.pop("num_local_experts"), "torch_dtype": config.pop("dtype")}
    config |= {"tensor_model_parallel_size": 2, "use_fused_head_and_loss_fn": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert_equals_transformers(loaded(QWEN, folder), QWEN)


def test_the_text_model_of_a_multimodal_one(copy, tmp_path):
    folder = copy(DEEPSEEK)
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    with altered(folder) as tensors:
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.weight"] = np.ones(3, np.float32)
    loaded(DEEPSEEK, folder).save_pretrained(tmp_path / "saved")
    assert_equals_transformers(loaded(DEEPSEEK, tmp_path / "saved"), DEEPSEEK)


@pytest.mark.parametrize(("name", "draft"), [(DEEPSEEK, "layers.3"), (ERNIE, "mtp_block.0")])
def test_draft_layers_and_kv_scales_are_left_out(copy, name, draft):
    edit((folder := copy(name)) / "config.json", num_nextn_predict_layers=1)
    with altered(folder) as tensors:
        for key in [key for key in tensors if "layers.2." in key]:
            tensors[key.replace("layers.2", draft)] = tensors[key]
        tensors[f"model.{draft}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{ATTENTION}.k_proj.k_scale"] = np.ones((), np.float32)
    assert_equals_transformers(loaded(name, folder), name)


def test_a_head_in_nvfp4(copy):
    with altered(folder := copy(name := "qwen3_moe_modelopt")) as tensors:
        q = quantize(tensors["lm_head.weight"].astype("f"))
        tensors["lm_head.weight"], tensors["lm_head.weight_scale"] = q.codes, q.scales
        tensors["lm_head.weight_scale_2"] = np.float32(q.global_scale)
    np.testing.assert_allclose(loaded(name, folder).lm_head.weight.numpy(), q.decode(), 1e-6)


def test_the_blocks_follow_settings_that_differ_by_layer(copy):
    config = json.loads((MODELS / ERNIE / "config.json").read_text())
    own = {key: config[key] for key in ("moe_k", "rms_norm_eps")}
    by_layer = dict.fromkeys(range(config["num_hidden_layers"]), own)
    edit((folder := copy(ERNIE)) / "config.json", moe_k=1, per_layer_config=by_layer)
    assert_equals_transformers(loaded(ERNIE, folder), ERNIE)


def test_a_stored_head_is_not_tied(copy):
    edit((folder := copy(QWEN)) / "config.json", tie_word_embeddings=True)
    assert_equals_transformers(loaded(QWEN, folder), QWEN)


def test_the_generation_config_is_read_and_saved(copy, tmp_path):
    folder, expected = copy(ERNIE), expected_of(ERNIE)
    stop = int(expected["generated"][0, 1])
    settings = {"do_sample": True, "top_k": 1, "eos_token_id": [2, stop]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    loaded(ERNIE, folder).save_pretrained(tmp_path / "saved")
    model = loaded(ERNIE, tmp_path / "saved")
    assert model.generation_config.decode_strategy == "sampling"
    actual = generated(model, expected["tokens"][:1])
    np.testing.assert_array_equal(actual, expected["generated"][:1, :2])


# ---- Saving


@each_model
def test_what_it_saves_it_loads_again(name, tmp_path):
    model = loaded(name)
    (tmp_path / "tokenizer.json").write_text("{}")
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(logits(loaded(name, tmp_path)), logits(model))
    saved, source = all_tensors(tmp_path), all_tensors(MODELS / name)
    assert {key.rpartition(".")[0] for key in saved} == {key.rpartition(".")[0] for key in source}
    if name.endswith(("modelopt", "mxfp4")):  # the producer's own tensors
        for key in (key for key in saved if "expert" in key or "bias" in key):
            np.testing.assert_array_equal(saved[key].astype("f"), source[key].astype("f"), key)


def test_w4a4_keeps_its_input_scales(tmp_path):
    name = "ernie4_5_moe_modelopt"
    model = loaded(name, precision="w4a4")
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(logits(loaded(name, tmp_path, precision="w4a4")), logits(model))
    assert relative_error(logits(model), logits(loaded(name))) > 0.01
    saved, source = all_tensors(tmp_path), all_tensors(MODELS / name)
    scales = [key for key in source if "experts" in key and key.endswith("input_scale")]
    assert scales
    assert [saved[key] for key in scales] == [source[key] for key in scales]


def test_the_state_dict_round_trips_through_a_file(copy, tmp_path):
    paddle.save(loaded(DEEPSEEK).state_dict(), str(tmp_path / "state"))
    with altered(folder := copy(DEEPSEEK)) as tensors:
        tensors |= {name: -array for name, array in tensors.items()}
    other = loaded(DEEPSEEK, folder)
    assert other.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    assert_equals_transformers(other, DEEPSEEK)


def test_saving_does_not_overwrite_a_model(copy):
    with pytest.raises(FileExistsError, match=r"has a config\.json already"):
        loaded(QWEN).save_pretrained(copy(QWEN))


@pytest.mark.parametrize(
    ("name", "message"),
    [(ERNIE, "parts of .*shared_experts.* differ"), ("ernie4_5_moe_mxfp4", "scales are not MXFP4")],
)
def test_updated_experts_that_no_checkpoint_can_hold(name, message, tmp_path):
    model = loaded(name)
    block = model.model.layers[1].mlp
    shapes = [(1, block.config.intermediate_size, 32)] * 2 + [
        (1, 32, block.config.intermediate_size)
    ]
    rng, new = np.random.default_rng(0), []
    for shape in shapes:
        q = F.nvfp4_quantize(tensor(rng.normal(size=shape), "float32"))
        scale = q.global_scale.expand(shape[:2]) if block.config.row_scales else q.global_scale
        new.append(F.NVFP4Tensor(q.codes, q.scales, scale))
    block.experts.update_([0 if block.config.row_scales else 5], *new)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


# ---- Refusals


def test_other_classes_are_refused():
    fleet = load("transformers.qwen3_moe.modeling").Qwen3MoeForCausalLM
    for kind, message in [
        (fleet, "give Qwen3MoeForCausalLMDeprecated instead"),
        (model_class("gpt_oss"), "GptOssForCausalLM is not supported; these .* are: Qwen2"),
        ("Ernie4_5_MoeForCausalLM", "model_class must be a class"),
    ]:
        with pytest.raises(TypeError, match=message):
            load_model(kind, MODELS / QWEN)
    with pytest.raises(CheckpointError, match="cannot hold: give DeepseekV3ForCausalLM"):
        loaded(QWEN, MODELS / DEEPSEEK)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_sliding_window": True}, "use_sliding_window, which is not supported"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling of type 'dynamic'"),
        ({"swiglu_limit": 1}, "a dense MLP cannot be clamped"),
        ({"swiglu_limits": [1, 1, 0]}, r"swiglu_limits\[[01]\], but a dense MLP cannot be clamped"),
        (
            {"per_layer_config": {"2": {"rope_theta": 5}}},
            r"\[2\].rope_theta, but .* for all layers",
        ),
        ({"rms_norm_eps_per_layer": [1e-6, 1, 1]}, "takes one rms_norm_eps for all layers"),
        ({"num_key_value_heads": 0}, "cannot build .* from config.json: ZeroDivisionError"),
        ({"num_key_value_heads": 4}, r"k_proj.weight has shape \[32, 32\], but .* \[64, 32\]"),
        ({"vocab_size": 41}, r"embed_tokens.weight has shape \[40, 32\]"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"num_hidden_layers": 4}, r"layers.3.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 2}, r"has model.layers.2.*, for which .* has no place"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, changes, message):
    edit((folder := copy(QWEN)) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        loaded(QWEN, folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.embed_tokens.weight", None, "so it is not a whole model"),
        ("lm_head.weight", None, "lm_head.weight is missing"),
        ("model.layers.2.mlp.experts.3.up_proj.weight", None, "3.up_proj.weight is missing"),
        ("lm_head.weight", np.nan, "lm_head.weight holds NaN"),
        ("model.norm.weight", np.inf, "norm.weight holds NaN or infinity"),
        (f"{ATTENTION}.v_proj.weight", 1e5, r"reaches 9.98e\+04, which float16 cannot hold"),
        (f"{ATTENTION}.o_proj.pre_quant_scale", 1, "pre_quant_scale, for which"),
        (f"{ATTENTION}.o_proj.weight_scale_inv", 1, "weight_scale_inv, for which"),
        ("lm_head.bias", 1, "lm_head.bias, for which"),
        ("other.embed_tokens.weight", 1, "has both model.embed_tokens.weight and other"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(copy, key, value, message):
    with altered(folder := copy(QWEN)) as tensors:
        if value is None:
            del tensors[key]
        else:
            tensors.setdefault(key, np.ones(4, ml_dtypes.bfloat16)).flat[-1] = value
    with pytest.raises(CheckpointError, match=message):
        loaded(QWEN, folder, dtype="float16")
