import errno
import json
import os
import resource
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import reference
from files import (
    CHECKPOINTS,
    DTYPE_NAMES,
    DTYPES,
    INDEX,
    WEIGHTS,
    all_tensors,
    altered,
    copy_of,
    edit,
    expected_of,
    read_tensors,
    reshard,
)
from tensors import relative_error, tensor

from paddle_moe_ops.checkpoint import CheckpointError, quantize_checkpoint
from paddle_moe_ops.nn import NVFP4MoE

ERNIE = "ernie4_5_moe_bf16"
WITH_EXPORTS = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected_w4a16.json"))


def digests(tensors):
    return {
        name: [DTYPE_NAMES[t.dtype], list(t.shape), zlib.crc32(t.tobytes())]
        for name, t in tensors.items()
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", WITH_EXPORTS)
def test_experts_equal_modelopts_export_and_the_rest_is_copied(device, tmp_path, name, shards):
    source, out = copy_of(name, tmp_path), tmp_path / "out"
    if shards > 1:
        reshard(source, shards)
    quantize_checkpoint(source, out)
    experts = json.loads((source / "expected_w4a16.json").read_text())
    parts = (".experts.", ".shared_expert.", ".shared_experts.", "put_linear.")
    rest = {n: t for n, t in all_tensors(source).items() if not any(p in n for p in parts)}
    assert digests(all_tensors(out)) == experts | digests(rest)
    assert (out / INDEX).exists() == (shards > 1)


def test_the_result_loads_and_says_what_it_is(cpu, tmp_path, caplog):
    source, out = copy_of(ERNIE, tmp_path), tmp_path / "new" / "out"
    with altered(source) as tensors:
        tensors["model.position_ids"] = np.arange(3)
        tensors["model.empty"] = np.zeros((0, 4), "f")
        tensors["mtp.experts.down_proj"] = np.ones((2, 16, 16), "f")
    reshard(source, 2)
    listed = json.loads((source / INDEX).read_text())["weight_map"]
    del listed["model.position_ids"]
    edit(source / INDEX, weight_map=listed)
    for file in ("templates/tool.jinja", ".git/HEAD"):
        (source / file).parent.mkdir()
        (source / file).write_text("text")
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("the same weights again")
    quantize_checkpoint(source, out)

    layer, expected = expected_of(ERNIE)
    y = NVFP4MoE.from_pretrained(out, layer)(tensor(expected["x"])).numpy()
    assert 0.05 < relative_error(y, expected["out"]) < 0.25
    assert (out / "tokenizer.json").read_text() == "{}"
    assert (out / "templates/tool.jinja").read_text() == "text"
    assert not any((out / file).exists() for file in ("pytorch_model.bin", ".git", ".incomplete"))
    assert "not the model's shards: pytorch_model.bin" in caplog.text
    np.testing.assert_array_equal(all_tensors(out)["model.position_ids"], [0, 1, 2])
    index = json.loads((out / INDEX).read_text())
    assert all(name in read_tensors(out / file) for name, file in index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in all_tensors(out).values())
    config = json.loads((out / "config.json").read_text())
    settings = config.pop("quantization_config")
    own = json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    assert config == json.loads((source / "config.json").read_text())
    assert settings["quant_algo"] == own["quant_algo"] == "W4A16_NVFP4"
    dense = [f"model.layers.0.mlp.{name}_proj" for name in ("down", "gate", "up")]
    assert settings["ignore"] == own["exclude_modules"]
    assert settings["ignore"] == [
        "lm_head",
        *dense,
        "model.layers.1.mlp.gate",
        "mtp.experts",
    ]


def test_the_report(cpu, tmp_path):
    source = CHECKPOINTS / "mixtral_bf16"
    (report,) = quantize_checkpoint(source, tmp_path).values()
    before, after = read_tensors(source / WEIGHTS), read_tensors(tmp_path / WEIGHTS)
    names = [name for name in before if ".experts." in name]
    decoded = [
        reference.Weight(after[name], after[f"{name}_scale"], after[f"{name}_scale_2"]).decode()
        for name in names
    ]
    exact = np.concatenate([before[name].astype("f").ravel() for name in names])
    error = relative_error(np.concatenate([matrix.ravel() for matrix in decoded]), exact)
    assert report.error == pytest.approx(error, rel=1e-4)
    assert (report.bytes_before, report.bytes_after) == (
        2 * exact.size,
        exact.size * 9 // 16 + 4 * len(names),
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_other_floats_and_an_expert_of_zeros(cpu, tmp_path, dtype):
    source, name = copy_of("mixtral_bf16", tmp_path), "model.layers.0.block_sparse_moe.experts"
    with altered(source) as tensors:
        tensors |= {key: array.astype(dtype) for key, array in tensors.items()}
        tensors[f"{name}.0.w2.weight"][:] = 0
    quantize_checkpoint(source, tmp_path / "out")
    out = read_tensors(tmp_path / "out" / WEIGHTS)
    zeros, other = (
        reference.Weight(*(out[f"{name}.{e}.w2.weight{s}"] for s in ("", "_scale", "_scale_2")))
        for e in (0, 1)
    )
    assert not zeros.decode().any()
    assert relative_error(other.decode(), tensors[f"{name}.1.w2.weight"].astype("f")) < 0.11


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("good_files", [0, 2, 4])  # two shards, the index and two configs
def test_a_failure_leaves_nothing_behind(cpu, tmp_path, monkeypatch, failure, good_files):
    reshard(source := copy_of(ERNIE, tmp_path), 2)
    before, synced = contents(tmp_path), []

    def fsync(descriptor):
        # A kill at this moment would leave nothing that loads, either.
        assert [path.name for path in (tmp_path / "out").iterdir()] == [".incomplete"]
        if len(synced) == good_files:
            raise failure
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(failure)):
        quantize_checkpoint(source, tmp_path / "out")
    assert contents(tmp_path) == before
    assert list(tmp_path.iterdir()) == [source]


def test_a_write_that_fails_is_an_oserror(cpu, tmp_path):
    """A limit on a file's size stands in for a full disk."""
    source = copy_of(ERNIE, tmp_path)
    (source / "expected.npz").unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        with pytest.raises(OSError, match=WEIGHTS) as caught:
            quantize_checkpoint(source, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [source]


def test_the_files_follow_the_umask(cpu, tmp_path):
    """A server often runs as another user."""
    before = os.umask(0o027)
    try:
        quantize_checkpoint(CHECKPOINTS / ERNIE, tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_other_tensors_of_any_type_are_copied(cpu, tmp_path):
    with altered(source := copy_of(ERNIE, tmp_path)) as tensors:
        others = {f"other.{name}": np.arange(1, 4).astype(dtype) for name, dtype in DTYPES.items()}
        tensors |= others
    quantize_checkpoint(source, tmp_path / "out")
    assert digests(others).items() <= digests(all_tensors(tmp_path / "out")).items()


def test_a_tensor_of_an_unknown_type_is_named(cpu, tmp_path):
    with altered(source := copy_of(ERNIE, tmp_path)) as tensors:
        tensors["other"] = np.zeros(3, np.int8)
    (source / WEIGHTS).write_bytes((source / WEIGHTS).read_bytes().replace(b'"I8"', b'"F4"', 1))
    with pytest.raises(CheckpointError, match="other has the dtype 'F4'"):
        quantize_checkpoint(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_memory_is_bounded_by_a_shard(cpu, tmp_path):
    shards, size = 8, 4 << 20
    with altered(source := copy_of(ERNIE, tmp_path)) as tensors:
        tensors |= {f"other.{index}": np.ones(size, np.uint8) for index in range(shards)}
    reshard(source, shards)
    tracemalloc.start()
    try:
        quantize_checkpoint(source, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * size


def test_an_existing_folder_is_filled_not_replaced(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantize_checkpoint(CHECKPOINTS / ERNIE, ".")
    assert Path("config.json").is_file()


def test_refusals(cpu, tmp_path):
    source = copy_of(ERNIE, tmp_path)
    before = contents(tmp_path)
    for taken in (source, source / WEIGHTS):
        with pytest.raises(FileExistsError, match="give a new or an empty folder"):
            quantize_checkpoint(source, taken)
    assert contents(tmp_path) == before
    with pytest.raises(CheckpointError, match="is quantized already"):
        quantize_checkpoint(CHECKPOINTS / "qwen3_moe_ct", tmp_path / "out")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    with altered(source) as tensors:
        tensors[name][3, 4] = -np.inf
    with pytest.raises(CheckpointError, match=f"{name} holds NaN or infinity"):
        quantize_checkpoint(source, tmp_path / "out")
    with altered(source) as tensors:
        del tensors["model.layers.1.mlp.gate.weight"]
    with pytest.raises(CheckpointError, match=r"gate\.weight is missing"):
        quantize_checkpoint(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_latent_projections_in_paddles_order_are_turned_with_the_experts(cpu, tmp_path):
    with altered(source := copy_of(name := "nemotron_h_bf16", tmp_path)) as tensors:
        latent = {key: t for key, t in tensors.items() if "latent_proj" in key}
        tensors |= {key: t.T for key, t in tensors.items() if t.ndim == 2}
    quantize_checkpoint(source, out := tmp_path / "out")
    layer, expected = expected_of(name)
    y = NVFP4MoE.from_pretrained(out, layer)(tensor(expected["x"])).numpy()
    assert relative_error(y, expected["out"]) < 0.25
    assert len(latent) == 2
    assert digests(latent).items() <= digests(all_tensors(out)).items()

    with altered(source) as tensors:
        tensors |= latent
    with pytest.raises(CheckpointError, match=r"fc1_latent_proj\.weight has shape"):
        quantize_checkpoint(source, tmp_path / "mixed")
    assert not (tmp_path / "mixed").exists()
