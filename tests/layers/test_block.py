"""`NVFP4MoE` as one operator: its results, and which calls take it."""

from unittest import mock

import numpy as np
import pytest
from blocks import BLOCKS, FLOAT_SHARED, ONE_LAUNCH, Block
from invariance import every_call_asks
from tensors import HALF_TYPES, captured, dirty_memory, floats, overwrite, tensor

from paddle_moe_ops.nn import NVFP4MoE

GATED_SHARED = {**FLOAT_SHARED, "shared_gate": True}


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", BLOCKS)
def test_equals_the_reference(device, launches, name, dtype):
    block = Block(dtype, **BLOCKS[name])
    for tokens in (1, 2, 4, 5, 40, 300):
        x = block.tokens(tokens)
        dirty_memory()
        out = block.layer(tensor(x, dtype))
        if name in ONE_LAUNCH and tokens <= 4:
            launches.assert_only("GEMV block")
        else:
            assert "GEMV block" not in launches.names()
        block.check(out, x)


@pytest.mark.parametrize("dtype", [*HALF_TYPES, "float32"])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_cpu_gives_the_bits_of_the_separate_operators(cpu, name, dtype):
    block = Block(dtype, **BLOCKS[name])
    layer, x = block.layer, tensor(block.tokens(7), dtype)
    with every_call_asks(layer.batch_invariant) as names:
        whole = layer(x)
    assert names == {"moe_block"}
    layer.route = layer.route
    with every_call_asks(layer.batch_invariant) as names:
        np.testing.assert_array_equal(floats(layer(x)), floats(whole))
    assert names >= {"router", "fused_moe"}


def test_an_invariant_block_sums_its_gate_as_a_traced_one_does(cpu):
    block = Block("float16", **GATED_SHARED, batch_invariant=True)
    x = block.tokens(3)
    with every_call_asks(True) as names:
        block.check(block.layer(tensor(x, "float16")), x)
    assert names == {"router", "float_moe", "fused_moe"}


@pytest.mark.parametrize("name", ["groups", "float shared, gate", "w4a4"])
def test_graphs_of_each_size_replay_with_new_tokens(gpu, name):
    block = Block("bfloat16", **BLOCKS[name])
    few, many = (tensor(block.tokens(count), "bfloat16") for count in (2, 40))
    with captured(lambda: block.layer(few)) as first, captured(lambda: block.layer(many)) as second:
        for given, replay in [(few, first), (many, second), (few, first)] * 3:
            x = block.tokens(given.shape[0])
            overwrite(given, tensor(x, "bfloat16"))
            block.check(out := replay(), x)
            np.testing.assert_array_equal(floats(out), floats(block.layer(given)))


@pytest.mark.parametrize("tokens", [2, 6])
def test_nan_stays_in_its_token(device, tokens):
    block = Block("bfloat16", **GATED_SHARED)
    x = block.tokens(tokens)
    dirty = x.copy()
    dirty[0, 37] = np.nan
    out = floats(block.layer(tensor(dirty, "bfloat16")))
    assert np.isnan(out[0]).all()
    block.check(tensor(out[1:], "bfloat16"), x[1:])


@pytest.mark.parametrize("tokens", [1, 6])
def test_the_shared_output_may_exceed_float16_where_its_gate_makes_up(device, tokens):
    block = Block("float16", **GATED_SHARED)
    x = block.tokens(1).repeat(tokens, 0)
    # The gate's logit becomes about -8, and the MLP's largest results pass 65504.
    block.gate = floats(tensor(-8 * x[:1] / (x[0] @ x[0]), "float16"))
    changed = {"shared_expert_gate.weight": tensor(block.gate, "float16")}
    for role, weight in zip(("up", "down"), block.mlp[1:], strict=True):
        weight.codes[:] *= 512
        changed[f"shared_experts.{role}_proj.weight"] = tensor(weight.codes, "float16")
    block.layer.set_state_dict(block.state | changed)
    assert np.abs(block.expected(x)).max() * np.exp(8) > 2 * 65504
    block.check(block.layer(tensor(x, "float16")), x)


def test_strided_unaligned_and_empty_inputs(cpu):
    block = Block("float32", **GATED_SHARED)
    x = block.tokens(3)
    strided = tensor(np.c_[x, x])[:, : x.shape[1]]
    unaligned = tensor(np.r_[np.float32(0), x.ravel()])[1:].reshape(x.shape)
    for given in (strided, unaligned):
        block.check(block.layer(given), x)
    assert block.layer(tensor(x[:0])).shape == [0, x.shape[1]]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (lambda: np.ones((2, 32), "f"), TypeError, "x must be a paddle.Tensor, but is ndarray"),
        (lambda: tensor(np.ones((2, 16)), "float16"), ValueError, r"x must have shape \[2, 32\]"),
        (lambda: tensor(np.ones(()), "float16"), ValueError, r"x must have shape \[\.\.\., H\]"),
        (lambda: tensor(np.ones((2, 32), "i")), TypeError, "must be bfloat16 or .* but is int32"),
    ],
)
def test_wrong_tokens(device, x, error, message):
    with pytest.raises(error, match=message):
        NVFP4MoE(32, 16, 4, 2)(x())


@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
def test_a_route_of_the_users_is_called(cpu, where):
    block = Block("float32")
    layer, x = block.layer, tensor(block.tokens(3))
    nowhere = mock.Mock(return_value=(tensor(np.full((3, 6), -1)), tensor(np.ones((3, 6), "f"))))
    assert floats(layer(x)).any()
    if where == "subclass":
        layer.__class__ = type("Subclass", (NVFP4MoE,), {})
    with mock.patch.object(layer if where == "instance" else type(layer), "route", nowhere):
        assert not floats(layer(x)).any()
    nowhere.assert_called_once()
