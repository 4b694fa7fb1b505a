"""State dicts that have the right shapes, and are not the layer's."""

import copy
from dataclasses import asdict

import numpy as np
import paddle
import pytest
from files import CHECKPOINTS, expected_of
from paddle.distributed.communication.group import Group
from tensors import W4A4_TOLERANCE, assert_close, floats, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

pytestmark = [pytest.mark.filterwarnings("ignore:Skip loading"), pytest.mark.usefixtures("cpu")]

X = np.ones((2, 32), "f")
ROUTING = np.zeros((2, 1), "i"), np.ones((2, 1), "f")
LAYERS = {
    "linear": lambda **options: NVFP4Linear(32, 16, **options),
    "experts": lambda **options: NVFP4Experts(32, 16, 2, **options),
    "block": lambda **options: NVFP4MoE(32, 16, 2, 1, **options),
}


def run(layer):
    return layer(*map(tensor, (X, *ROUTING) if isinstance(layer, NVFP4Experts) else [X]))


def arrays(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def load(name, **options):
    return NVFP4MoE.from_pretrained(CHECKPOINTS / name, expected_of(name)[0], **options)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_weight_only_state_in_a_w4a4_layer(kind):
    layer = LAYERS[kind](precision="w4a4")
    layer.set_state_dict(LAYERS[kind]().state_dict())
    for each in (layer, layer, copy.deepcopy(layer)):
        with pytest.raises(ValueError, match=r"came without .*input_scale.*'w4a16'"):
            run(each)
    # Nor does its own state dict make up any scales.
    with pytest.raises(ValueError, match=r"input_scale must (be|hold) a positive"):
        LAYERS[kind](precision="w4a4").set_state_dict(layer.state_dict())


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_that_a_graph_may_hold_refuses_it_at_the_load(kind):
    layer = LAYERS[kind](precision="w4a4")
    run(layer)
    state = paddle.nn.LayerList([LAYERS[kind]()]).state_dict()
    with pytest.raises(ValueError, match=r"came without .*input_scale"):
        paddle.nn.LayerList([layer]).set_state_dict(state)
    assert not floats(run(layer)).any()


def test_the_scales_may_come_later_and_outlast_new_weights():
    name = "qwen3_moe_ct"
    source, expected = load(name, precision="w4a4"), expected_of(name)[1]
    state, x = arrays(source), tensor(expected["x"])
    scales = {key: state.pop(key) for key in list(state) if key.endswith("input_scale")}
    block = NVFP4MoE(**asdict(source.config), precision="w4a4")
    block.set_state_dict(state)
    for key, scale in scales.items():
        with pytest.raises(ValueError, match=key):
            block(x)
        block.set_state_dict({key: scale})
    for _ in range(2):
        assert_close(block(x), expected["out_w4a4"], "float32", tolerance=W4A4_TOLERANCE)
        block.set_state_dict(state)


def block_of(kind, rank, ranks=2):
    return load("deepseek_v3_modelopt", **{kind: Group(rank, 0, list(range(ranks)))})


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("ep_group", "has experts 0 to 7 .* holds experts 8 to 15"),
        ("tp_group", "has experts 0 to 15 and channels 0 to .* holds experts 0 to 15 and channels"),
    ],
)
def test_another_ranks_state(kind, message, tmp_path):
    first, second = (paddle.nn.LayerList([block_of(kind, rank)]) for rank in range(2))
    paddle.save(first.state_dict(), path := str(tmp_path / "rank0.pdparams"))
    before = arrays(second)
    with pytest.raises(ValueError, match=f"another rank's: .*{message}"):
        second.set_state_dict(paddle.load(path))
    with pytest.raises(ValueError, match="another rank's"):
        for target, value in zip(second.state_dict().values(), arrays(first).values(), strict=True):
            target.set_value(value)
    np.testing.assert_equal(arrays(second), before)
    assert first.set_state_dict(paddle.load(path)) == ([], [])


@pytest.mark.parametrize(("kind", "ranks"), [("tp_group", 2), ("ep_group", 4)])
def test_a_state_from_another_kind_of_split(kind, ranks):
    """Paddle would skip the entries of other shapes, with a warning, and load the router."""
    with pytest.raises(ValueError, match="another rank's"):
        block_of("ep_group", 0).set_state_dict(block_of(kind, 0, ranks).state_dict())


def test_a_ranks_state_from_release_0_1_has_no_sharding_and_loads_whole():
    state = arrays(source := block_of("ep_group", 1))
    old = {key: value for key, value in state.items() if key != "sharding"}
    block = NVFP4MoE(**asdict(source.config), ep_group=Group(1, 0, [0, 1]))
    assert block.set_state_dict(old) == ([], [])
    np.testing.assert_equal(arrays(block), state)


def test_a_group_of_one_has_the_whole_blocks_state():
    assert list(arrays(block_of("ep_group", 0, 1))) == list(arrays(load("deepseek_v3_modelopt")))
