"""Checkpoints that are damaged, of another kind, or saved differently."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from tensors import DATA, assert_close, tensor

from paddle_moe_ops.checkpoint import CheckpointError, MoEReader
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
DEEPSEEK = DATA / "checkpoints/deepseek_v3_modelopt"
SHARDED = DATA / "checkpoints/qwen3_moe_modelopt"
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEEPSEEK, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def split_header(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), bytearray(data[end:])


def rewrite(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_loads(folder, source=DEEPSEEK):
    expected = np.load(source / "expected.npz")
    out = NVFP4MoE.from_pretrained(folder, 1)(tensor(expected["x"]))
    assert_close(out, expected["layer1.out"], "float32")


def assert_refused(folder, message, layer=1):
    with pytest.raises(CheckpointError, match=message):
        NVFP4MoE.from_pretrained(folder, layer)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(folder, encoding):
    for path in folder.glob("*.json"):
        text = path.read_text().replace("NVFP4", "nvfp4")
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert_loads(folder)


def test_settings_in_config_json_alone(folder):
    (folder / "hf_quant_config.json").unlink()
    assert_loads(folder)


def test_a_hub_id_fetches_only_the_shards_of_its_layer(monkeypatch):
    fetched = []

    def download(repository, file):
        assert repository == "owner/model"
        fetched.append(file)
        return str(SHARDED / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads("owner/model", SHARDED)
    index = json.loads((SHARDED / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in index.items() if name.startswith("model.layers.1.")}
    assert {file for file in fetched if file.endswith(".safetensors")} == needed
    assert needed < set(index.values())


def test_a_wide_shared_expert_becomes_several(folder):
    """Two copies of the shared expert, side by side, must come back as that expert twice."""
    header, data = split_header(folder / "model.safetensors")
    for name, entry in header.items():
        if "shared_experts" in name and len(entry["shape"]) == 2:
            one = np.frombuffer(bytes(data[slice(*entry["data_offsets"])]), "B").reshape(
                entry["shape"]
            )
            two = np.concatenate([one, one], axis=int("down_proj" in name))
            entry.update(shape=two.shape, data_offsets=[len(data), len(data) + two.size])
            data += two.tobytes()
    rewrite(folder / "model.safetensors", header, data)
    edit(folder / "config.json", n_shared_experts=2)
    expected = np.load(DEEPSEEK / "expected.npz")
    out = NVFP4MoE.from_pretrained(folder, 1)(tensor(expected["x"]))
    assert_close(out, 2 * expected["layer1.out"] - expected["layer1.routed_out"], "float32")


def test_layers_that_are_no_moe():
    assert_refused(DEEPSEEK, "layer 0 .* is a dense MLP", layer=0)
    assert_refused(DEEPSEEK, "no MoE in layer 2", layer=2)
    with pytest.raises(TypeError, match="layer must be a layer's number"):
        MoEReader(DEEPSEEK, "1")


def test_no_such_folder(tmp_path):
    assert_refused(tmp_path / "absent", "neither a folder nor a Hugging Face id")
    assert_refused(tmp_path, "config.json is missing")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "'llama' is not supported"),
        ({"n_shared_experts": None}, "shared_experts.up_proj.weight, which config.json does not"),
        ({"n_routed_experts": 8}, "experts.8.up_proj.weight, which config.json does not"),
        ({"scoring_func": "softmax"}, "scoring_func = 'softmax', but"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob = 'false', which is no valid bool"),
        (
            {"moe_intermediate_size": 64},
            r"has shape \[128, 128\], but config.json implies \[64, 128",
        ),
        ({"quantization_config": None}, "is not quantized"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "by compressed-tensors"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quantized as NVFP4_AWQ"),
        ({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size 32"),
        (
            {
                "quantization_config": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {EXPERT: {"quant_algo": "FP8"}},
                }
            },
            "up_proj is quantized as FP8",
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


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("weight_scale", b"\x7f", r"weight_scale is NaN or negative at \[0, 0\]"),
        ("weight_scale_2", np.float32("inf").tobytes(), "weight_scale_2 is inf"),
        ("weight_scale_2", None, "weight_scale_2 is missing"),
    ],
)
def test_a_bad_tensor_is_named(folder, suffix, content, message):
    header, data = split_header(folder / "model.safetensors")
    if content is None:
        del header[f"{EXPERT}.{suffix}"]
    else:
        begin = header[f"{EXPERT}.{suffix}"]["data_offsets"][0]
        data[begin : begin + len(content)] = content
    rewrite(folder / "model.safetensors", header, data)
    assert_refused(folder, f"{EXPERT}.{message}")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("absent.safetensors", "absent.safetensors is missing"),
        ("../copy/model.safetensors", "outside its folder"),
        (str(DEEPSEEK / "model.safetensors"), "outside its folder"),
    ],
    ids=["absent", "parent", "absolute"],
)
def test_an_index_that_names_a_wrong_shard(folder, file, message):
    header, _ = split_header(folder / "model.safetensors")
    index = {"weight_map": dict.fromkeys(header, file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, message)
