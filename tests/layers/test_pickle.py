"""Pickles and copies hold settings and the checkpoint layout, never the packed one."""

import copy
import pickle
import pickletools

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, expected_of
from paddle.distributed.communication.group import Group
from tensors import DATA, GPU, W4A4_TOLERANCE, assert_close, floats, pack, rounded, tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="2.6 cannot pickle a tensor")

X = rounded(np.random.default_rng(0).normal(size=(5, 32)), "bfloat16")


@pytest.fixture(autouse=True)
def places_of_the_cudart_plugin(monkeypatch):
    """Paddle unpickles a tensor by the name of its place, in which it turns "cuda" into "gpu"."""
    if GPU and GPU.startswith("cudart"):
        creation, plugin = paddle.tensor.creation, paddle.CustomPlace("cudart", 0)
        named = creation._get_paddle_place
        monkeypatch.setattr(
            creation, "_get_paddle_place", lambda p: plugin if "rt:" in str(p) else named(p)
        )


def modules_in(stored):
    words = (argument for _, argument, _ in pickletools.genops(stored))
    return {word for word in words if isinstance(word, str) and word.startswith("paddle_moe_ops")}


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("deepseek_v3_modelopt", "w4a16"),
        ("gpt_oss_modelopt", "w4a16"),
        ("glm4_moe_modelopt_float_experts", "w4a16"),
        ("nemotron_h_modelopt_latent", "w4a16"),
        ("qwen3_moe_ct", "w4a4"),
    ],
)
def test_a_block(device, name, precision):
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, precision=precision)
    stored = pickle.dumps(block)
    assert all(entry.numpy().tobytes() in stored for entry in block.state_dict().values())
    assert modules_in(stored) == {"paddle_moe_ops.nn.moe"}
    out = pickle.loads(stored)(tensor(expected["x"], "bfloat16"))
    if precision == "w4a4":
        assert_close(out, expected["out_w4a4"], "bfloat16", tolerance=W4A4_TOLERANCE)
    else:
        assert_close(out, expected["out"], "bfloat16")


class Named(NVFP4Linear):
    def __init__(self, name):
        super().__init__(32, 16, bias=False)
        self.config = name


def test_a_subclass_in_a_parent_keeps_its_attributes_and_its_weights(device):
    weight = reference.random_weight(np.random.default_rng(0), 16, 32)
    model = paddle.nn.Sequential(Named("projection"))
    keys = "0.weight", "0.weight_scale", "0.weight_scale_2"
    model.set_state_dict(dict(zip(keys, weight, strict=True)))
    model.eval()
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (type(other[0]), other[0].config, other[0].training) == (Named, "projection", False)
        assert_close(other(tensor(X, "bfloat16")), X @ weight.decode().T, "bfloat16")


def test_only_a_shallow_copy_shares_the_weights(cpu):
    layer = NVFP4Linear(32, 16)
    shallow, deep = copy.copy(layer), copy.deepcopy(layer)
    layer.state_dict()["bias"].set_value(np.ones(16, "f"))
    np.testing.assert_array_equal(floats(shallow(tensor(X))), 1)
    np.testing.assert_array_equal(floats(deep(tensor(X))), 0)


def test_a_copy_of_a_ranks_block_is_that_ranks(cpu):
    group = Group(1, 0, [0, 1])
    block = copy.deepcopy(NVFP4MoE(32, 32, 5, 2, ep_group=group))
    assert block.experts.num_experts == 2
    assert block.state_dict()["sharding"].numpy().tolist() == [[3, 5], [0, 32]]


def test_a_layer_from_release_0_1_is_refused():
    with pytest.raises(pickle.UnpicklingError, match=r"by paddle_moe_ops 0\.1\.0.*state_dict"):
        pickle.loads((DATA / "stable/layer.pickle").read_bytes())


def test_a_layer_in_another_form_is_refused(cpu):
    state = NVFP4Experts(16, 16, 2).__getstate__() | {"version": 2}
    with pytest.raises(pickle.UnpicklingError, match="pickled in form 2, but"):
        NVFP4Experts.__new__(NVFP4Experts).__setstate__(state)


def test_a_pickle_keeps_w4a8(widest):
    folder = CHECKPOINTS / "deepseek_v3_modelopt"
    layer, expected = expected_of(folder.name)
    x = tensor(expected["x"], widest)
    block = NVFP4MoE.from_pretrained(folder, layer, precision="w4a8")
    other, experts = pickle.loads(pickle.dumps((block, block.experts)))
    np.testing.assert_array_equal(other(x).numpy(), block(x).numpy())
    after, before = (
        F.fused_moe(x, packed, *block.route(x), precision="w4a8")
        for packed in (experts, block.experts)
    )
    np.testing.assert_array_equal(after.numpy(), before.numpy())


def test_packed_experts(device):
    rng = np.random.default_rng(0)
    weights, routing = (
        reference.random_experts(rng, 4, 32, 48),
        reference.random_routing(rng, 5, 4, 2),
    )
    bias = rng.normal(size=(4, 32)).astype("f")
    stored = pickle.dumps(pack(weights, down_bias=bias))
    assert all(array.tobytes() in stored for weight in weights for array in weight)
    out = F.fused_moe(tensor(X, "bfloat16"), pickle.loads(stored), *map(tensor, routing))
    assert_close(out, reference.moe(X, weights, *routing, down_bias=bias), "bfloat16")


def test_a_pack_from_release_0_1_opens_while_the_layout_is_the_same(cpu, monkeypatch):
    stored = (DATA / "stable/pack.pickle").read_bytes()
    source, packed = pickle.loads(stored)
    expected = X @ reference.Weight(*source).decode().T
    assert_close(F.nvfp4_linear(tensor(X), packed), expected, "float32")
    monkeypatch.setattr(_native, "LAYOUT_VERSION", 2)
    with pytest.raises(pickle.UnpicklingError, match="in a layout that has changed"):
        pickle.loads(stored)
