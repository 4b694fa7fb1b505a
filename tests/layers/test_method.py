"""`method="search"` reaches the quantizer from each layer, and from `quantize`."""

import numpy as np
import pytest
from files import CHECKPOINTS, WEIGHTS, read_tensors
from reference import Weight
from reference_quantizer import search
from tensors import tensor

from paddle_moe_ops.checkpoint import quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4Linear, NVFP4MoE

SOURCE, EXPERTS = CHECKPOINTS / "ernie4_5_moe_bf16", "model.layers.1.mlp.experts"
SUFFIXES = ("weight", "weight_scale", "weight_scale_2")


def stored(module):
    tensors = read_tensors(SOURCE / WEIGHTS)
    return np.stack([tensors[f"{EXPERTS}.{e}.{module}.weight"] for e in range(4)]).astype("f")


def held(layer, prefix=""):
    state = layer.state_dict()
    return Weight(*(state[prefix + suffix].numpy() for suffix in SUFFIXES)).decode()


def test_from_pretrained(device):
    block = NVFP4MoE.from_pretrained(SOURCE, 1, method="search")
    expected = search(stored("up_proj")).decode()
    np.testing.assert_array_equal(held(block, "experts.up_proj.")[:4], expected)


def test_from_float(device):
    stacks = [stored(f"{role}_proj") for role in ("gate", "up", "down")]
    router = tensor(np.ones((stacks[0].shape[-1], 4), "f"))
    weights = (tensor(stack.swapaxes(1, 2).copy()) for stack in stacks)
    block = NVFP4MoE.from_float(router, *weights, top_k=2, method="search")
    np.testing.assert_array_equal(held(block, "experts.down_proj."), search(stacks[2]).decode())


def test_a_linear_layer(device):
    weight = stored("up_proj")[0]
    layer = NVFP4Linear.from_float(tensor(weight.T.copy()), method="search")
    np.testing.assert_array_equal(held(layer), search(weight).decode())


def test_the_command(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `quantize` would take SIGTERM
    assert main(["quantize", str(SOURCE), str(tmp_path), "--method", "search"]) == 0
    out = read_tensors(tmp_path / WEIGHTS)
    expected = search(stored("down_proj")[3])
    for suffix, array in zip(SUFFIXES, expected, strict=True):
        assert out[f"{EXPERTS}.3.down_proj.{suffix}"].tobytes() == array.tobytes()


def test_an_unknown_method_is_refused_before_any_work(cpu, tmp_path):
    message = "method must be 'nearest' or 'search', but is 'best'"
    with pytest.raises(ValueError, match=message):
        quantize_checkpoint(tmp_path / "absent", tmp_path / "out", method="best")
    with pytest.raises(ValueError, match=message):
        NVFP4MoE.from_pretrained(CHECKPOINTS / "mixtral_modelopt", 0, method="best")
