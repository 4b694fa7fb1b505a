import copy
from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS
from tensors import HALF_TYPES, assert_close, captured, floats, overwrite, rounded, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4MoE, swap_experts

BLOCKS = [
    ("qwen3_moe_modelopt", 0),
    ("qwen3_moe_modelopt", 1),
    ("qwen3_moe_modelopt_i192_split", 0),
    ("qwen3_moe_modelopt_mixed_w4a16", 0),
    ("deepseek_v3_modelopt", 1),
]


def load(name, layer):
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer)
    return block, expected["x"], expected[f"layer{layer}.out"]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("name", "layer"), BLOCKS)
def test_equals_transformers(device, name, layer, dtype):
    block, x, expected = load(name, layer)
    assert_close(block(tensor(x, dtype)), expected, dtype)
    ids = np.load(CHECKPOINTS / name / "expected.npz")[f"layer{layer}.topk_ids"]
    np.testing.assert_array_equal(np.sort(block.route(tensor(x, dtype))[0].numpy()), ids)


@pytest.mark.parametrize(("name", "layer"), BLOCKS)
def test_float32_is_exact(cpu, name, layer):
    block, x, expected = load(name, layer)
    assert_close(block(tensor(x)), expected, "float32")


def test_any_leading_axes(device):
    block, x, expected = load(*BLOCKS[-1])
    assert_close(block(tensor(x[0], "bfloat16")), expected[0], "bfloat16")
    out = block(tensor(x[:6].reshape(2, 3, -1), "bfloat16"))
    assert_close(out, expected[:6].reshape(2, 3, -1), "bfloat16")
    assert block(tensor(x[:0], "bfloat16")).shape == [0, 256]


def test_forward_can_be_captured(gpu):
    block, x, expected = load(*BLOCKS[-1])
    placeholder = tensor(np.zeros_like(x), "bfloat16")
    with captured(lambda: block(placeholder)) as replay:
        overwrite(placeholder, tensor(x, "bfloat16"))
        assert_close(replay(), expected, "bfloat16")


def test_state_round_trips_through_a_parent_and_a_file(device, tmp_path):
    cases = [load(*BLOCKS[2]), load(*BLOCKS[-1])]
    blocks = [block for block, _, _ in cases]
    paddle.save(paddle.nn.LayerList(blocks).state_dict(), str(tmp_path / "state"))
    fresh = paddle.nn.LayerList([NVFP4MoE(**asdict(block.config)) for block in blocks])
    assert not floats(fresh[1](tensor(cases[1][1], "bfloat16"))).any()
    assert fresh.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    for block, (_, x, expected) in zip(fresh, cases, strict=True):
        assert_close(block(tensor(x, "bfloat16")), expected, "bfloat16")


def test_state_is_in_the_checkpoint_layout(device):
    block, _, _ = load(*BLOCKS[2])
    stored = (CHECKPOINTS / BLOCKS[2][0] / "model.safetensors").read_bytes()
    state = block.state_dict()
    assert state["experts.down_proj.weight"].shape == [8, 128, 96]
    assert len(state) == 10
    assert all(value.numpy()[5].tobytes() in stored for value in state.values())


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_partial_load_takes_effect_and_a_refused_one_loses_nothing(device):
    block, x, expected = load(*BLOCKS[0])
    state = {key: value.numpy() for key, value in block.state_dict().items()}
    block.set_state_dict(
        {"experts.up_proj.weight_scale_2": 2 * state["experts.up_proj.weight_scale_2"]}
    )
    assert_close(block(tensor(x, "bfloat16")), 2 * expected, "bfloat16")
    state["experts.gate_proj.weight_scale"][0, 0, 0] = 0x7F
    with pytest.raises(ValueError, match="gate has a NaN"):
        block.set_state_dict(state)
    assert_close(block(tensor(x, "bfloat16")), 2 * expected, "bfloat16")


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("run_between", [False, True])
def test_codes_and_their_scales_come_in_different_loads(cpu, run_between):
    source, x, expected = load(*BLOCKS[-1])
    first = source.state_dict()
    second = {key: first.pop(key) for key in list(first) if key.endswith("weight_scale")}
    block = NVFP4MoE(**asdict(source.config))
    block.set_state_dict(first)
    if run_between:
        block(tensor(x))
    block.set_state_dict(second)
    assert_close(block(tensor(x)), expected, "float32")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("gate.weight", lambda old: old.astype(np.float64), "must be bfloat16, .* but is float64"),
        ("gate.e_score_correction_bias", lambda old: old.astype(np.float16), "must be float32"),
        ("experts.up_proj.weight_scale_2", lambda old: old * np.nan, "must be finite"),
    ],
)
def test_a_bad_state_is_refused(cpu, key, change, message):
    block, x, expected = load(*BLOCKS[-1])
    state = {name: value.numpy() for name, value in block.state_dict().items()}
    with pytest.raises((TypeError, ValueError), match=f"{key} {message}"):
        block.set_state_dict({**state, key: change(state[key])})
    assert_close(block(tensor(x)), expected, "float32")


def test_an_entry_keeps_the_value_that_it_is_given(cpu):
    block, x, expected = load(*BLOCKS[0])
    state, key = block.state_dict(), "experts.down_proj.weight_scale_2"
    state[key].set_value(2 * state[key].numpy())
    assert_close(block(tensor(x)), 2 * expected, "float32")
    block.set_state_dict(state)
    assert_close(block(tensor(x)), 2 * expected, "float32")


def test_a_deep_copy(cpu):
    block, x, expected = load(*BLOCKS[-1])
    assert_close(copy.deepcopy(block)(tensor(x)), expected, "float32")


def test_moving_and_casting_a_parent(device):
    paddle.set_device("cpu")
    block, x, expected = load(*BLOCKS[-1])
    paddle.nn.LayerList([block]).to(device=device, dtype="float16")
    paddle.set_device(device)
    assert_close(block(tensor(x, "float16")), expected, "float16")


def experts_and_routing():
    rng = np.random.default_rng(0)
    weights = reference.random_experts(rng, 4, 64, 48)
    layer = NVFP4Experts(64, 48, 4)
    state = {
        f"{name}_proj.weight{suffix}": array
        for name, weight in zip(("gate", "up", "down"), weights, strict=True)
        for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True)
    }
    assert layer.set_state_dict(state) == ([], [])
    ids, scores = reference.random_routing(rng, 5, 4, 2)
    x, scores = rounded(rng.normal(size=(5, 64)), "bfloat16"), rounded(scores, "bfloat16")
    return layer, (x, ids, scores), reference.moe(x, weights, ids, scores)


def test_experts_alone(device):
    layer, (x, ids, scores), expected = experts_and_routing()
    assert_close(layer(tensor(x, "bfloat16"), tensor(ids), tensor(scores)), expected, "bfloat16")


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_experts_take_16_bit_routing_weights(cpu, dtype):
    layer, (x, ids, scores), expected = experts_and_routing()
    assert_close(layer(tensor(x), tensor(ids), tensor(scores, dtype)), expected, "float32")


def test_there_is_nothing_to_swap_in_our_own_block(cpu):
    with pytest.raises(ValueError, match="LayerList has no MoE block with float experts"):
        swap_experts(paddle.nn.LayerList([NVFP4MoE(32, 16, 4, 2)]))


def test_repr(cpu):
    assert repr(NVFP4Experts(32, 16, 4)) == (
        "NVFP4Experts(hidden_size=32, intermediate_size=16, num_experts=4, precision=w4a16)"
    )
    assert repr(NVFP4MoE(32, 16, 4, 2)) == (
        "NVFP4MoE(hidden_size=32, intermediate_size=16, num_experts=4, top_k=2, "
        "num_shared_experts=0, precision=w4a16)"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: NVFP4MoE(24, 16, 4, 2),
            "hidden_size must be a positive multiple of 16, but is 24",
        ),
        (lambda: NVFP4MoE(32, 16, 4, 1, n_group=3), "n_group must divide the 4 experts"),
        (lambda: NVFP4Experts(32, 16, 0), "num_experts must be positive, but is 0"),
        (lambda: NVFP4MoE(32, 16, 4, 2, shared_gate=True), "shared_gate needs shared experts"),
        (lambda: NVFP4MoE(32, 16, 4, 2, latent_size=8), "latent_size must be a positive multiple"),
        (lambda: NVFP4MoE(32, 16, 4, 2, unquantized=["gate"]), "name experts, but names 'gate'"),
        (lambda: NVFP4MoE(32, 16, 4, 2, activation="swigluoai", gated=False), "needs a gate"),
        (lambda: NVFP4MoE(32, 16, 4, 5), "top_k must be 1 to num_experts = 4, but is 5"),
        (lambda: NVFP4MoE(32, 16, 4, 2, precision="w8a8"), "precision must be .* 'w8a8'"),
    ],
)
def test_wrong_sizes(cpu, build, message):
    with pytest.raises(ValueError, match=message):
        build()
