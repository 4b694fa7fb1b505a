"""Block-FP8 checkpoints as sources, for `quantize` and for quantizing on load."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from files import (
    CHECKPOINTS,
    WEIGHTS,
    all_tensors,
    altered,
    edit,
    read_tensors,
    reshard,
    write_tensors,
)
from reference import Weight
from reference_fp8 import to_8_bits, to_block_fp8
from reference_quantizer import quantize
from tensors import floats

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

ERNIE, BLOCK = "ernie4_5_moe_bf16", "model.layers.1.mlp"
UNEVEN = (48, 80)  # which leaves a partial block along both axes


def fp8_copy(name, parent, *options):
    folder = shutil.copytree(CHECKPOINTS / name, parent / "fp8")
    return folder, to_block_fp8(folder, *options)


@pytest.mark.parametrize(
    ("name", "block", "exponents", "shards"),
    [
        (ERNIE, (128, 128), False, 1),
        (ERNIE, UNEVEN, False, 3),  # a weight and its scales lie in different shards
        (ERNIE, UNEVEN, True, 1),
        ("granitemoe_bf16", (16, 80), False, 1),  # stacks
        ("gpt_oss_bf16", UNEVEN, False, 1),  # stacks with K first, which stay stacks
        ("nemotron_h_bf16", UNEVEN, False, 1),
    ],
)
def test_quantize_gives_what_the_decoded_weights_give(
    device, tmp_path, name, block, exponents, shards
):
    source, decoded = fp8_copy(name, tmp_path, block, exponents)
    stored = read_tensors(source / WEIGHTS)
    if shards > 1:
        reshard(source, shards)
    plain = shutil.copytree(CHECKPOINTS / name, tmp_path / "plain")
    write_tensors(plain / WEIGHTS, decoded)
    quantize_checkpoint(source, tmp_path / "ours")
    quantize_checkpoint(plain, tmp_path / "expected")

    ours, expected = all_tensors(tmp_path / "ours"), all_tensors(tmp_path / "expected")
    assert ours.keys() == expected.keys()
    for key, tensor in expected.items():
        if tensor.dtype == np.float32 and f"{key}_scale_inv" in stored:
            assert ours[key].dtype.name == "bfloat16"
            tensor = to_8_bits(tensor)
        np.testing.assert_array_equal(ours[key].astype("f"), tensor.astype("f"), key)
    for file in ("config.json", "hf_quant_config.json"):
        texts = [(tmp_path / folder / file).read_text() for folder in ("ours", "expected")]
        assert json.loads(texts[0]) == json.loads(texts[1])


def test_the_report_counts_a_byte_for_each_weight(cpu, tmp_path):
    source, decoded = fp8_copy(ERNIE, tmp_path)
    (report,) = quantize_checkpoint(source, tmp_path / "out").values()
    assert report.bytes_before == sum(t.size for n, t in decoded.items() if "experts." in n)


def test_a_stack_outside_the_blocks_and_an_activation_scale(cpu, tmp_path):
    source = shutil.copytree(CHECKPOINTS / ERNIE, tmp_path / "fp8")
    with altered(source) as tensors:
        tensors["mtp.experts.down_proj"] = np.random.default_rng(0).normal(size=(2, 64, 96))
    decoded = to_block_fp8(source, UNEVEN)
    with altered(source) as tensors:
        tensors[f"{BLOCK}.experts.0.up_proj.input_scale"] = np.ones((), "f")
    quantize_checkpoint(source, tmp_path / "out")
    out = all_tensors(tmp_path / "out")
    np.testing.assert_array_equal(
        out["mtp.experts.down_proj"].astype("f"), to_8_bits(decoded["mtp.experts.down_proj"])
    )
    assert not [name for name in out if name.endswith(("input_scale", "_scale_inv"))]


def test_a_text_parts_settings_are_replaced_too(cpu, tmp_path):
    source, _ = fp8_copy(ERNIE, tmp_path)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({"model_type": "vl", "text_config": config}))
    quantize_checkpoint(source, tmp_path / "out")
    assert '"fp8"' not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize("block", [(128, 128), UNEVEN])
def test_a_layer_quantizes_it_on_load(device, tmp_path, block):
    source, decoded = fp8_copy(ERNIE, tmp_path, block)
    layer = NVFP4MoE.from_pretrained(source, 1)
    assert layer.config.unquantized == ()
    state = layer.state_dict()
    for module in ("gate_proj", "up_proj", "down_proj"):
        parts = (state[f"experts.{module}.weight{suffix}"] for suffix in ("", "_scale", "_scale_2"))
        held = Weight(*(part.numpy() for part in parts)).decode()
        experts = np.stack([decoded[f"{BLOCK}.experts.{e}.{module}.weight"] for e in range(4)])
        np.testing.assert_array_equal(held[:4], quantize(experts).decode())
    np.testing.assert_array_equal(floats(state["gate.weight"]), decoded[f"{BLOCK}.gate.weight"])


def test_experts_are_not_decoded_before_their_turn(tmp_path):
    """One projection of DeepSeek-V3's experts takes 15 GB in float32."""
    reader = MoEReader(Checkpoint(fp8_copy(ERNIE, tmp_path)[0]), 1)
    tracemalloc.start()
    experts = reader.routed("up")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < np.asarray(experts[0].values).nbytes


def test_inspect_agrees(tmp_path, capsys):
    assert main(["inspect", str(fp8_copy(ERNIE, tmp_path)[0]), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == "block FP8"
    assert "experts, once quantized" in report["memory_bytes"]


@pytest.mark.parametrize("module", [f"{BLOCK}.experts.2.up_proj", "model.layers.0.mlp.up_proj"])
def test_a_missing_scale_is_named_and_nothing_is_written(cpu, tmp_path, module):
    source, _ = fp8_copy(ERNIE, tmp_path)
    with altered(source) as tensors:
        del tensors[f"{module}.weight_scale_inv"]
    with pytest.raises(CheckpointError, match=f"{module}.weight_scale.* is missing"):
        quantize_checkpoint(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nan_is_refused(cpu, tmp_path):
    source, _ = fp8_copy(ERNIE, tmp_path)
    with altered(source) as tensors:
        tensors[f"{BLOCK}.experts.2.up_proj.weight"].view(np.uint8)[3, 5] = 0x7F
    with pytest.raises(CheckpointError, match=r"experts.2.up_proj.weight .*NaN"):
        NVFP4MoE.from_pretrained(source, 1)


@pytest.mark.parametrize("size", [128, [128], [0, 128], [128.0, 128], "128"])
def test_a_malformed_block_size(tmp_path, size):
    source, _ = fp8_copy(ERNIE, tmp_path)
    settings = {"quant_method": "fp8", "weight_block_size": size}
    edit(source / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match="weight_block_size must be two positive integers"):
        Checkpoint(source)
