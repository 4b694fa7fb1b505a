"""Checkpoints that are damaged, of another kind, or saved differently."""

import json
import re
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from files import (
    CHECKPOINTS,
    INDEX,
    WEIGHTS,
    altered,
    copy_of,
    edit,
    expected_of,
    read_tensors,
    reshard,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
DEEPSEEK, SHARDED = CHECKPOINTS / "deepseek_v3_modelopt", CHECKPOINTS / "qwen3_moe_modelopt"
BLOCK = "model.layers.1.mlp"
EXPERT = f"{BLOCK}.experts.3.up_proj"


@pytest.fixture
def folder(tmp_path):
    return copy_of(DEEPSEEK.name, tmp_path)


def assert_loads(folder, source=DEEPSEEK):
    layer, expected = expected_of(source.name)
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")


def assert_refused(folder, message, layer=1):
    with pytest.raises(CheckpointError, match=message):
        NVFP4MoE.from_pretrained(folder, layer)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(folder, encoding):
    for path in folder.glob("*.json"):
        text = path.read_text().replace("NVFP4", "nvfp4")
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert_loads(folder)


@pytest.mark.parametrize("name", ["deepseek_v3_ct", "qwen3_moe_modelopt_mixed_w4a16"])
def test_configs_in_capitals(tmp_path, name):
    folder = copy_of(name, tmp_path)
    for path in folder.glob("*.json"):
        path.write_text(re.sub(r'"[^"]*"', lambda text: text[0].upper(), path.read_text()))
    assert_loads(folder, CHECKPOINTS / name)


@pytest.mark.parametrize(
    ("own_file", "in_config"),
    [
        (None, {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}),
        (None, {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}),
        ({"quant_algo": "W4A16_NVFP4"}, None),
        ({"quantization": {"quant_algo": "NVFP4"}}, {"quant_method": "fp8"}),
        (None, {"quantization": {"quant_algo": "NVFP4"}}),
        (None, None),
    ],
)
def test_spellings_of_the_format(folder, own_file, in_config):
    (folder / "hf_quant_config.json").unlink()
    if own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(own_file))
    edit(folder / "config.json", quantization_config=in_config)
    assert_loads(folder)


def test_scattered_shards_behind_links(folder, tmp_path):
    reshard(folder, 5)
    (links := tmp_path / "snapshot").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    assert_loads(links)


def test_activation_scales_do_not_matter(folder):
    with altered(folder) as tensors:
        names = [name for name in tensors if name.endswith("input_scale")]
        for name, value in zip(names, [0, 1e-42, np.inf, np.nan], strict=False):
            tensors[name] = np.float32(value)
        del tensors[names[-1]]
    assert_loads(folder)


def test_a_quantized_router(folder):
    weight = reference.random_weight(np.random.default_rng(0), 16, 256)
    with altered(folder) as tensors:
        for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True):
            tensors[f"{BLOCK}.gate.weight{suffix}"] = array
    router = NVFP4MoE.from_pretrained(folder, 1).state_dict()["gate.weight"]
    np.testing.assert_array_equal(router.numpy(), weight.decode())


def test_a_wide_shared_expert_becomes_several(folder):
    """Two copies of the shared expert, side by side, must come back as that expert twice."""
    with altered(folder) as tensors:
        for name, one in tensors.items():
            if "shared_experts" in name and one.ndim == 2:
                tensors[name] = np.concatenate([one, one], axis=int("down_proj" in name))
    edit(folder / "config.json", n_shared_experts=2)
    expected = np.load(DEEPSEEK / "expected.npz")
    out = NVFP4MoE.from_pretrained(folder, 1)(tensor(expected["x"]))
    assert_close(out, 2 * expected["layer1.out"] - expected["layer1.routed_out"], "float32")


def test_layers_that_are_no_moe():
    assert_refused(DEEPSEEK, "layer 0 .* is a dense MLP; the MoE layers are 1", layer=0)
    assert_refused(DEEPSEEK, "no MoE in layer 2", layer=2)
    with pytest.raises(TypeError, match="layer must be a layer's number"):
        NVFP4MoE.from_pretrained(DEEPSEEK, "1")


def test_no_such_folder(tmp_path):
    assert_refused(tmp_path / "absent", "neither a folder nor a Hugging Face id")
    assert_refused(tmp_path, "config.json is missing")
    assert_refused("~no such user/model", "neither a folder nor a Hugging Face id")
    assert_refused(DEEPSEEK / WEIGHTS, "is a file: give the folder")


@pytest.mark.parametrize("kind", [str, Path])
def test_a_path_from_home(folder, monkeypatch, kind):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_loads(kind(f"~/{folder.name}"))


def test_a_single_file_beside_stale_shards(folder):
    reshard(folder, 2)
    (folder / WEIGHTS).symlink_to(DEEPSEEK / WEIGHTS)
    assert_refused(folder, "has both model.safetensors and an index of other files")


def test_rotations_load_only_if_they_are_folded_into_the_weights(tmp_path):
    folder = copy_of("deepseek_v3_ct", tmp_path)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]

    def rotate(*locations):
        group = {"type": "hadamard", "apply": [{"location": place} for place in locations]}
        transforms = {"transform_config": {"config_groups": {"v": group}}}
        edit(folder / "config.json", quantization_config=settings | transforms)

    rotate("weight_output", "weight_input")
    assert_loads(folder, CHECKPOINTS / "deepseek_v3_ct")
    rotate("weight_input", "input")
    assert_refused(folder, "rotates activations")


def test_one_checkpoint_serves_many_layers():
    checkpoint, expected = Checkpoint(SHARDED), np.load(SHARDED / "expected.npz")
    assert checkpoint.moe_layers() == [0, 1]
    for layer in (0, 1):
        out = NVFP4MoE.from_pretrained(checkpoint, layer)(tensor(expected["x"]))
        assert_close(out, expected[f"layer{layer}.out"], "float32")


def test_pickled_weights_are_not_opened(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pickled weights are not read")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "'llama' is not supported"),
        ({"n_shared_experts": None}, "shared_experts.*, which config.json does not account for"),
        ({"n_routed_experts": 8}, r"experts\.(8|9|1\d)\..*, which config.json does not account"),
        ({"scoring_func": "softmax"}, "scoring_func = 'softmax', but"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob = 'false', which is no valid bool"),
        (
            {"moe_intermediate_size": 64},
            r"has shape \[128, 128\], but config.json implies \[64, 128",
        ),
        ({"n_routed_experts": 2**30}, "experts.16.gate_proj.weight is missing"),
        ({"hidden_size": 250}, "hidden_size = 250, but NVFP4 needs a positive multiple of 16"),
        ({"moe_k": 2}, "moe_k = 2, but .* only 4 is supported"),
        ({"quantization_config": {"group_size": 16}}, "have no quant_algo"),
        ({"n_group": 3}, "2 of 3 groups .* does not fit 16 experts"),
        ({"num_experts_per_tok": 9}, "sends a token to 9 of 8 experts"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'; these are supported"),
        ({"text_config": 3}, "text_config of config.json must be a JSON object"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized by gptq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantized by fp8"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "dense"}},
            "is compressed-tensors' dense",
        ),
        ({"quantization_config": {"quant_algo": "W4A8_NVFP4_FP8"}}, "as W4A8_NVFP4_FP8"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quantized as NVFP4_AWQ"),
        ({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size 32"),
        (
            {
                "quantization_config": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {EXPERT: {"quant_algo": "INT8"}},
                }
            },
            "up_proj is quantized as INT8",
        ),
    ],
)
def test_other_kinds_are_refused_by_name(folder, changes, message):
    (folder / "hf_quant_config.json").unlink()
    edit(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("size", [0, 5, 100, 600_000])
def test_a_truncated_file(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    assert_refused(folder, "model.safetensors is truncated")


@pytest.mark.parametrize(("shift", "message"), [(48, "is truncated"), (-48, "is damaged")])
def test_bytes_lost_or_repeated_before_another_layer(folder, shift, message):
    """As a badly resumed download leaves it: the block's tensors are in the file, but displaced."""
    with altered(folder) as tensors:
        tensors["model.norm.weight"] = np.ones(256, "f")
    content = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(content[:-2048] + content[-2048 + shift :])
    assert_refused(folder, f"model.safetensors {message}")


def one_nan(old):
    old[-1, 2] = np.nan
    return old


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERT}.weight_scale", one_nan, r" is NaN or negative at \[127, 2\]"),
        (f"{EXPERT}.weight_scale_2", lambda _: np.float32("inf"), " is inf"),
        (f"{EXPERT}.weight_scale_2", None, " is missing"),
        (f"{EXPERT}.weight", None, " is missing"),
        (f"{EXPERT}.weight", lambda old: old.view(ml_dtypes.float8_e4m3fn), " is FP8"),
        (f"{EXPERT}.weight", lambda old: old.astype("e"), " is F16, yet has scales"),
        (f"{EXPERT}.pre_quant_scale", lambda _: np.ones(256, "f"), ": it is AWQ"),
        (f"{EXPERT}.bias", lambda _: np.ones(128, "f"), ", which config.json does not account"),
        (f"{BLOCK}.gate.weight", one_nan, " holds NaN"),
        (f"{BLOCK}.gate.weight", None, " is missing"),
        (
            f"{BLOCK}.gate.e_score_correction_bias",
            lambda old: old - np.inf,
            " holds NaN or infinity",
        ),
    ],
)
def test_a_bad_tensor_is_named(folder, name, change, message):
    with altered(folder) as tensors:
        old = tensors.pop(name, None)
        if change:
            tensors[name] = change(old)
    assert_refused(folder, name + message)


@pytest.mark.parametrize("value", [0, -1, np.inf])
def test_a_bad_divisor_is_named(tmp_path, value):
    with altered(folder := copy_of("deepseek_v3_ct", tmp_path)) as tensors:
        tensors[f"{EXPERT}.weight_global_scale"][:] = value
    assert_refused(folder, f"{EXPERT}.weight_global_scale is {value}")


def test_a_nan_in_floats_is_named(tmp_path):
    with altered(folder := copy_of("ernie4_5_moe_bf16", tmp_path)) as tensors:
        one_nan(tensors[f"{EXPERT}.weight"])
    assert_refused(folder, f"{EXPERT}.weight holds NaN")


@pytest.mark.parametrize(
    ("left", "unquantized"),
    [
        ("shared_experts.down_proj", ("shared_experts",)),
        ("experts.3.up_proj", ("experts",)),
        ("_proj", ("experts", "shared_experts")),
    ],
)
def test_what_was_left_in_floats_is_not_quantized(folder, left, unquantized):
    with altered(folder) as tensors:
        for name in [n for n in tensors if n.startswith(BLOCK) and n.endswith(f"{left}.weight")]:
            parts = (tensors.pop(name + suffix) for suffix in ("", "_scale", "_scale_2"))
            tensors[name] = reference.Weight(*parts).decode()
    assert NVFP4MoE.from_pretrained(folder, 1).config.unquantized == unquantized
    assert_loads(folder)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("weight", one_nan, " holds NaN"),
        ("weight", lambda old: old.T, r" has shape \[96, 64\], but config.json implies \[64, 96"),
        ("weight_scale", None, " is missing"),
    ],
)
def test_a_bad_fp8_shared_expert_is_named(tmp_path, suffix, change, message):
    name = f"backbone.layers.1.mixer.shared_experts.up_proj.{suffix}"
    with altered(folder := copy_of("nemotron_h_modelopt_fp8", tmp_path)) as tensors:
        old = tensors.pop(name)
        if change:
            tensors[name] = change(old)
    assert_refused(folder, name + message)


def test_the_input_scale_of_an_fp8_shared_expert_replaces_no_other(folder):
    """For a rank that holds only some of the experts, and so looks for the largest scale itself."""
    with altered(folder) as tensors:
        shared = f"{BLOCK}.shared_experts.up_proj"
        tensors[f"{shared}.weight"] = np.ones((128, 256), ml_dtypes.float8_e4m3fn)
        tensors[f"{shared}.weight_scale"] = tensors.pop(f"{shared}.weight_scale_2")
        tensors[f"{shared}.input_scale"] = np.float32(100)
        del tensors[f"{EXPERT}.input_scale"]
    reader = MoEReader(Checkpoint(folder), 1)
    reader.kept = range(3, 4)
    expected = tensors[f"{BLOCK}.experts.0.up_proj.input_scale"]  # ModelOpt gives all the same
    assert reader.input_scale("up", *reader.routed("up")) == expected


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("absent.safetensors", "absent.safetensors is missing"),
        ("../copy/part.safetensors", "outside its folder"),
        (str(DEEPSEEK / "model.safetensors"), "outside its folder"),
    ],
    ids=["absent", "parent", "absolute"],
)
def test_an_index_that_names_a_wrong_shard(folder, file, message):
    part = (folder / WEIGHTS).rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(read_tensors(part), file)}
    (folder / INDEX).write_text(json.dumps(index))
    assert_refused(folder, message)


@settings(suppress_health_check=list(HealthCheck), max_examples=150)
@given(st.sampled_from([WEIGHTS, "config.json", "hf_quant_config.json"]), st.data())
def test_a_changed_byte_of_text_never_gives_another_exception(tmp_path_factory, file, data):
    folder = copy_of("glm4_moe_modelopt", tmp_path_factory.mktemp("damaged"))
    content = bytearray((folder / file).read_bytes())
    text = 8 + int.from_bytes(content[:8], "little") if file == WEIGHTS else len(content)
    content[data.draw(st.integers(0, text - 1))] = data.draw(st.sampled_from(b'019-."e[ \0\xff'))
    (folder / file).write_bytes(content)
    with suppress(CheckpointError):
        assert NVFP4MoE.from_pretrained(folder, 1)(tensor(np.ones((1, 96), "f"))).shape == [1, 96]


@settings(suppress_health_check=list(HealthCheck), max_examples=60)
@given(st.sampled_from(["cut", "hole", "gone"]), st.data())
def test_a_file_that_lost_bytes_is_refused_or_does_not_matter(tmp_path_factory, damage, data):
    source = CHECKPOINTS / "glm4_moe_modelopt"
    folder = copy_of(source.name, tmp_path_factory.mktemp("damaged"))
    reshard(folder, 2)
    path = folder / data.draw(st.sampled_from([INDEX, "part0.safetensors", "part1.safetensors"]))
    content = path.read_bytes()
    at = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:at] + (content[at + 16 :] if damage == "hole" else b""))
    if damage == "gone":
        path.unlink()
    with suppress(CheckpointError):
        assert_loads(folder, source)
