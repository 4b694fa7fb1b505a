"""What is particular to MXFP4 files and to DeepSeek-V4. test_families.py checks their results."""

import copy
import re
from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest
import reference
from files import CHECKPOINTS, WEIGHTS, altered, copy_of, edit, expected_of, read_tensors
from reference_mxfp4 import decode, random_weight
from tensors import assert_close, floats, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

GPT_OSS, CT, V4 = "gpt_oss_mxfp4", "deepseek_v3_ct_mxfp4", "deepseek_v4_mxfp4"
# Each spelling's codes and scales, of the down projection of expert 2.
DOWN = {
    GPT_OSS: ("model.layers.0.mlp.experts.down_proj_", "blocks", "scales"),
    CT: ("model.layers.1.mlp.experts.2.down_proj.weight_", "packed", "scale"),
    V4: ("layers.0.ffn.experts.2.w2.", "weight", "scale"),
}
pytestmark = pytest.mark.filterwarnings("error:.*were rounded")


def names_of(name):
    stem, *suffixes = DOWN[name]
    return [stem + suffix for suffix in suffixes]


def down_of(tensors, name):
    """Views of those codes and scales, as bytes."""
    codes, scales = (tensors[key].view(np.uint8) for key in names_of(name))
    return (codes[2].reshape(96, -1), scales[2]) if name == GPT_OSS else (codes, scales)


def held(block, prefix, index=()):
    state = block.state_dict()
    arrays = (state[f"{prefix}.weight{end}"].numpy() for end in ("", "_scale", "_scale_2"))
    return reference.Weight(*arrays).decode(index)


def load(folder, name, **options):
    return NVFP4MoE.from_pretrained(folder, expected_of(name)[0], **options)


@pytest.mark.parametrize("name", DOWN)
def test_rows_far_apart_are_held_exactly_and_survive_a_state_and_a_copy(device, tmp_path, name):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        codes, scales = down_of(tensors, name)
        scales[::3] -= 60
    block = load(folder, name)
    fresh = NVFP4MoE(**asdict(block.config))
    assert fresh.set_state_dict(block.state_dict()) == ([], [])
    x = tensor(expected_of(name)[1]["x"], "bfloat16")
    for layer in (block, fresh, copy.deepcopy(block)):
        np.testing.assert_array_equal(held(layer, "experts.down_proj", 2), decode(codes, scales))
        np.testing.assert_array_equal(floats(layer(x)), floats(block(x)))


def test_a_row_that_spans_too_much_is_rounded_aloud(cpu, tmp_path):
    with altered(folder := copy_of(GPT_OSS, tmp_path)) as tensors:
        codes, scales = down_of(tensors, GPT_OSS)
        scales[5, 1] = scales[5, 0] - 19
    with pytest.warns(RuntimeWarning, match=r"1 of the 192 blocks of .*down_proj_scales\[2\] were"):
        block = load(folder, GPT_OSS)
    errors = np.abs(held(block, "experts.down_proj", 2) - decode(codes, scales))
    assert 0 < errors.max() == errors[5, 32:].max() <= 2.0 ** (int(scales[5, 0]) - 127 - 17)


@pytest.mark.parametrize("name", DOWN)
def test_a_nan_scale_is_named(cpu, tmp_path, capsys, name):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        down_of(tensors, name)[1][7, 0] = 255
    message = f"{names_of(name)[1]} is NaN at {[2, 7, 0] if name == GPT_OSS else [7, 0]}"
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(folder, name)
    assert main(["inspect", str(folder)]) == 1
    assert message in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("lost", [0, 1], ids=["codes", "scales"])
@pytest.mark.parametrize("name", DOWN)
def test_a_missing_tensor_is_named(cpu, tmp_path, name, lost):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        del tensors[names_of(name)[lost]]
    with pytest.raises(CheckpointError, match=f"{names_of(name)[lost]} is missing"):
        load(folder, name)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        (CT, DOWN[CT][0] + "scale", np.ones((96, 2), "u1"), r"\[96, 2\], but .* \[96, 1\]"),
        (CT, DOWN[CT][0] + "zero_point", np.ones((96, 1), "u1"), "zero_point, which config"),
        (V4, DOWN[V4][0] + "scale", np.ones((256, 1), "f"), "must be U8 or F8_E8M0, but is F32"),
        (V4, "layers.0.ffn.shared_experts.w2.scale", np.full((2, 1), 255, "u1"), "w2.* holds NaN"),
        (GPT_OSS, DOWN[GPT_OSS][0][:-1], np.ones((8, 64, 96), "f"), "_blocks and .*down_proj,"),
    ],
)
def test_a_wrong_tensor_is_named(cpu, tmp_path, name, key, value, message):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        tensors[key] = value
    with pytest.raises(CheckpointError, match=message):
        load(folder, name)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (GPT_OSS, {"quantization_config": None}, "it is MXFP4, not plain NVFP4"),
        (GPT_OSS, {"hidden_size": 112}, "is MXFP4, which needs a multiple of 32 inputs"),
        (V4, {"expert_dtype": "fp8"}, "w1.scale, which config.json does not account for"),
        (V4, {"norm_topk_prob": False}, "norm_topk_prob = False, but"),
        (V4, {"mlp_layer_types": ["hash_moe"]}, "layers.0.ffn a hash layer"),
        (V4, {"mlp_layer_types": None, "num_hash_layers": 1}, "layers.0.ffn a hash layer"),
        (V4, {"mlp_layer_types": None, "num_hash_layers": None}, "layers.0.ffn a hash layer"),
    ],
)
def test_a_config_that_is_refused(cpu, tmp_path, name, changes, message):
    edit((folder := copy_of(name, tmp_path)) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder, name)


def test_the_clamp_has_a_default(cpu, tmp_path):
    text = ((folder := copy_of(V4, tmp_path)) / "config.json").read_text()
    (folder / "config.json").write_text(text.replace("swiglu_limit", "unread"))
    expected = expected_of(V4)[1]
    assert_close(load(folder, V4)(tensor(expected["x"])), expected["out"], "float32")


def test_mixed_precision_that_only_its_layers_declare(cpu, tmp_path):
    """As in the first revisions of NVIDIA's DeepSeek-V4."""
    folder = copy_of("deepseek_v4_modelopt", tmp_path)
    layers = {"layers.0.ffn.experts.0.w1": {"quant_algo": "NVFP4", "awq_block_size": 16}}
    edit(folder / "config.json", quantization_config={"quantized_layers": layers})
    assert Checkpoint(folder).format.name == "ModelOpt MIXED_PRECISION"


def test_mxfp4_beside_nvfp4(cpu, tmp_path):
    """One latent projection and one expert's matrix. All the others then have row scales too."""
    name, rng = "nemotron_h_modelopt_latent", np.random.default_rng(0)
    block = "backbone.layers.1.mixer"
    replaced = {"fc1_latent_proj": (48, 96), "experts.3.down_proj": (48, 32)}
    weights = {module: random_weight(rng, *shape) for module, shape in replaced.items()}
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        for module, (codes, scales) in weights.items():
            for key in [key for key in tensors if key.startswith(f"{block}.{module}.")]:
                del tensors[key]
            tensors[f"{block}.{module}.weight_packed"] = codes
            tensors[f"{block}.{module}.weight_scale"] = scales.view(ml_dtypes.float8_e8m0fnu)
    (folder / "hf_quant_config.json").unlink()
    groups = {kind: {"format": f"{kind}-pack-quantized"} for kind in ("mxfp4", "nvfp4")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit(folder / "config.json", quantization_config=settings)
    mixed, plain = load(folder, name), load(CHECKPOINTS / name, name)
    for place, expected in {
        ("fc1_latent_proj", ()): decode(*weights["fc1_latent_proj"]),
        ("experts.down_proj", 3): decode(*weights["experts.3.down_proj"]),
        ("experts.down_proj", 4): held(plain, "experts.down_proj", 4),
        ("fc2_latent_proj", ()): held(plain, "fc2_latent_proj"),
        ("shared_experts.up_proj", 0): held(plain, "shared_experts.up_proj", 0),
    }.items():
        np.testing.assert_array_equal(held(mixed, *place), expected)


@pytest.mark.parametrize("name", DOWN)
def test_w4a4_has_no_activation_scales(cpu, name):
    with pytest.raises(CheckpointError, match="'w4a4' needs activation scales"):
        load(CHECKPOINTS / name, name, precision="w4a4")


def test_inspect_counts_the_converted_size(capsys):
    stored = read_tensors(CHECKPOINTS / GPT_OSS / WEIGHTS)
    rows = [array for key, array in stored.items() if key.endswith("_scales")]
    size = sum(array.size * 18 + array[..., 0].size * 4 for array in rows)
    assert main(["inspect", str(CHECKPOINTS / GPT_OSS)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "format: MXFP4" in printed
    assert f"{size / 2**10:.1f} KiB of NVFP4 experts" in printed


@pytest.mark.parametrize("name", DOWN)
def test_paddles_order_is_named_as_the_cause(cpu, tmp_path, name):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        for key, array in tensors.items():
            if "experts." in key and array.ndim > 1 and "bias" not in key:
                tensors[key] = np.moveaxis(array, int(name == GPT_OSS), -1)
    with pytest.raises(CheckpointError, match=r"axes are in the order \[in, out\]") as error:
        load(folder, name)
    assert "config.json" not in str(error.value)
    assert main(["inspect", str(folder)]) == 1
