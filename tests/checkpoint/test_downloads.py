"""Files as a stopped download or a clone without Git LFS leaves them, and zeros that are meant."""

import json
import re

import numpy as np
import pytest
from files import CHECKPOINTS, INDEX, WEIGHTS, altered, copy_of, expected_of, write_tensors
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
ALL = sorted(folder.name for folder in CHECKPOINTS.iterdir())
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 1028080\n"
STOPPED = " has only zeros from .* incomplete download .* download it again"


def clear(path, begin, end=None):
    content = np.fromfile(path, np.uint8)
    content[begin:end] = 0
    content.tofile(path)


def start_of(path, name):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return start + json.loads(content[8:start])[name]["data_offsets"][0]


@pytest.mark.parametrize("name", ALL)
def test_a_shard_whose_last_third_is_zeros(tmp_path, capsys, name):
    shard = max((folder := copy_of(name, tmp_path)).glob("*.safetensors"))
    clear(shard, shard.stat().st_size * 2 // 3)
    with pytest.raises(CheckpointError, match=shard.name + STOPPED):
        NVFP4MoE.from_pretrained(folder, expected_of(name)[0])
    assert main(["inspect", str(folder)]) == 1
    assert re.search(shard.name + STOPPED, "".join(capsys.readouterr()))


@pytest.mark.parametrize("name", ["deepseek_v3_modelopt", "qwen3_moe_ct", "qwen3_moe_bf16"])
def test_a_download_that_stopped_after_any_block(tmp_path, name):
    shard = (folder := copy_of(name, tmp_path)) / WEIGHTS
    for stop in reversed(range(0, shard.stat().st_size - 32768, 16384)):
        clear(shard, stop)
        with pytest.raises(CheckpointError, match=WEIGHTS + STOPPED):
            NVFP4MoE.from_pretrained(folder, expected_of(name)[0])


@pytest.mark.parametrize(
    ("name", "first"),
    [("qwen3_moe_ct", "5.up_proj.weight_packed"), ("qwen3_moe_bf16", "4.down_proj.weight")],
    ids=["half an expert", "whole experts and the router"],
)
def test_a_download_that_stopped_between_two_tensors(tmp_path, name, first):
    shard = (folder := copy_of(name, tmp_path)) / WEIGHTS
    clear(shard, start_of(shard, f"model.layers.0.mlp.experts.{first}"))
    with pytest.raises(CheckpointError, match=STOPPED):
        NVFP4MoE.from_pretrained(folder, 0)


def test_a_stopped_download_still_lists_its_tensors_but_gives_none(tmp_path):
    """The FastDeploy plugin goes by the names to claim a folder, and must then see the error."""
    shard = (folder := copy_of("qwen3_moe_ct", tmp_path)) / WEIGHTS
    clear(shard, shard.stat().st_size * 2 // 3)
    shards, router = Checkpoint(folder).shards, "model.layers.0.mlp.gate.weight"
    assert router in shards
    with pytest.raises(CheckpointError, match=STOPPED):
        shards.dtype(router)


def test_a_hole_that_a_download_in_parts_left(tmp_path):
    shard = (folder := copy_of("qwen3_moe_bf16", tmp_path)) / WEIGHTS
    clear(shard, 1 << 18, 1 << 19)
    message = rf"{WEIGHTS} has only zeros from byte {1 << 18} to {1 << 19}"
    with pytest.raises(CheckpointError, match=message):
        NVFP4MoE.from_pretrained(folder, 0)
    with pytest.raises(CheckpointError, match=message):
        quantize_checkpoint(folder, tmp_path / "out")


def test_quantize_does_not_copy_a_hole_in_another_tensor(tmp_path):
    with altered(folder := copy_of("mixtral_bf16", tmp_path)) as tensors:
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = np.full((64, 96), 0.1, "f")
    begin = start_of(folder / WEIGHTS, "lm_head.weight")
    clear(folder / WEIGHTS, begin + 10_000, begin + 30_000)
    with pytest.raises(CheckpointError, match=STOPPED):
        quantize_checkpoint(folder, tmp_path / "out")


@pytest.mark.parametrize("pruned", [(7,), (5, 6, 7), (2, 3)])
@pytest.mark.parametrize("cleared", ["weight_packed", "weight_packed|weight_scale"])
@pytest.mark.parametrize("matrices", ["up", "gate|up|down"])
def test_experts_that_were_pruned_to_zero_load(tmp_path, pruned, cleared, matrices):
    """Expert 7's codes are the last bytes of this file."""
    pattern = rf"experts\.({'|'.join(map(str, pruned))})\.({matrices})_proj\.({cleared})$"
    with altered(folder := copy_of("qwen3_moe_ct", tmp_path)) as tensors:
        by_place = sorted(tensors, key=lambda name: (name.endswith("packed"), name))
        tensors |= {name: tensors.pop(name) for name in by_place}
        for name in filter(re.compile(pattern).search, by_place):
            tensors[name][:] = 0
    assert any((folder / WEIGHTS).read_bytes()[-16384:]) == (7 not in pruned)
    layer, expected = expected_of("qwen3_moe_ct")
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"])).numpy()
    spared = ~np.isin(expected["topk_ids"], pruned).any(-1)
    assert_close(tensor(out[spared]), expected["out"][spared], "float32")
    assert main(["inspect", str(folder)]) == 0


def padded(shape, kept):
    """Random numbers in the corner `kept`, and zeros around them."""
    array = np.zeros(shape, np.float16)
    array[tuple(map(slice, kept))] = np.random.default_rng(0).standard_normal(kept)
    return array


SPARSE = padded((64, 96), (48, 96)) * (np.random.default_rng(1).random((64, 96)) < 0.1)
ZERO = np.zeros((64, 96), np.float16)


@pytest.mark.parametrize(
    "last",
    [
        pytest.param([padded((64, 96), (40, 96))], id="vocabulary padding"),
        pytest.param([padded((64, 96), (40, 96)), np.zeros(512, "f")], id="then a bias"),
        pytest.param([padded((64, 96), (40, 80))], id="rows and columns"),
        pytest.param([padded((64, 96), (40, 96))] * 2 + [ZERO], id="padded, then pruned"),
        pytest.param([padded((64, 96), (64, 80)), ZERO], id="columns, then pruned"),
        pytest.param([padded((4, 64, 96), (2, 64, 96))], id="pruned in a stack"),
        pytest.param([padded((64, 96), (1, 1))], id="one-hot"),
        pytest.param([padded((1024,), (100,))], id="a vector"),
        pytest.param([np.eye(96, 64, dtype="f")], id="identity"),
        pytest.param([SPARSE], id="sparse"),
        pytest.param([ZERO, np.zeros((0, 4, 4), "f")], id="a zero matrix"),
    ],
)
def test_other_zeros_that_are_meant(tmp_path, last):
    folder = copy_of("mixtral_bf16", tmp_path)
    with altered(folder) as tensors:
        tensors |= {f"other.{index}.weight": array for index, array in enumerate(last)}
    shards = Checkpoint(folder).shards
    for index, array in enumerate(last):
        name, dtypes = f"other.{index}.weight", ("F16", "F32")
        np.testing.assert_array_equal(shards.read(name, dtypes, array.shape), array)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("file", ["model-00003-of-00003.safetensors", INDEX, "config.json"])
def test_a_git_lfs_pointer(tmp_path, file, newline):
    ((folder := copy_of("qwen3_moe_modelopt", tmp_path)) / file).write_text(
        POINTER, newline=newline
    )
    with pytest.raises(CheckpointError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        NVFP4MoE.from_pretrained(folder, 1)


@pytest.mark.parametrize("content", [b"", b'{"model_type": ' + bytes(100)])
def test_a_config_that_did_not_arrive(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json is empty or ends in zeros"):
        Checkpoint(tmp_path)


def test_quantize_names_the_pointers_that_it_copies(tmp_path, caplog):
    ((folder := copy_of("mixtral_bf16", tmp_path)) / "tokenizer.json").write_text(POINTER)
    quantize_checkpoint(folder, tmp_path / "out")
    assert re.search("Git LFS pointers.*: tokenizer.json", caplog.text)


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_a_snapshot_that_was_copied_without_its_blobs(tmp_path, file):
    ((folder := copy_of("mixtral_modelopt", tmp_path)) / file).unlink()
    (folder / file).symlink_to("../../blobs/4d")
    with pytest.raises(CheckpointError, match=f"{file} is a link to ../../blobs/4d, which does"):
        Checkpoint(folder)


def test_a_shard_that_was_replaced_is_not_read_by_its_old_header(tmp_path):
    checkpoint = Checkpoint(folder := copy_of("mixtral_modelopt", tmp_path))
    checkpoint.shards.close()
    write_tensors(folder / WEIGHTS, {"other": np.ones(1 << 16, "f")})
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        NVFP4MoE.from_pretrained(checkpoint, 0)
