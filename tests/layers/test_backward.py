"""`backward` through a layer raises, instead of giving the residual's share alone."""

import numpy as np
import paddle
import pytest
from files import CHECKPOINTS, expected_of
from paddle.distributed.communication.group import Group
from tensors import assert_close, floats, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
needs_paddle_3 = pytest.mark.skipif(paddle.__version__ < "3", reason="needs its static graphs")

NO_GRADIENT = "paddle_moe_ops has no gradient for"
ALONE = Group(0, 0, [0])


def wanting(array):
    return paddle.to_tensor(np.asarray(array, "f"), stop_gradient=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek_v3_modelopt", {}),
        ("deepseek_v3_modelopt", {"tp_group": ALONE}),
        ("deepseek_v3_modelopt", {"ep_group": ALONE}),
        ("qwen2_moe_modelopt", {}),
        ("glm4_moe_modelopt_float_experts", {}),
        ("nemotron_h_modelopt_latent", {}),
    ],
)
def test_a_block(name, options):
    layer, expected = expected_of(name)
    block, x = (
        NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **options),
        wanting(expected["x"]),
    )
    assert_close(out := block(x), expected["out"], "float32")
    for result in (x + out, block.route(x)[1]):
        with pytest.raises(OSError, match=NO_GRADIENT):
            result.sum().backward()
    assert block(x[:0]).shape == x[:0].shape

    x = wanting(expected["x"])
    with paddle.no_grad():
        unrecorded = block(x)
    (x + unrecorded + block(x.detach())).sum().backward()
    np.testing.assert_array_equal(floats(x.grad), 1)


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_a_linear_layer(precision):
    scale = 0.01 if precision == "w4a4" else None
    layer = NVFP4Linear.from_float(paddle.nn.Linear(32, 32), precision=precision, input_scale=scale)
    assert layer(tensor(np.ones((2, 32), "f"))).stop_gradient
    x = wanting(np.ones((2, 32)))
    with pytest.raises(OSError, match=NO_GRADIENT):
        (x + layer(x)).sum().backward()


def test_experts_under_a_router_that_learns():
    x, weights = tensor(np.ones((2, 32), "f")), wanting(np.ones((2, 1)))
    with pytest.raises(OSError, match=NO_GRADIENT):
        NVFP4Experts(32, 16, 2)(x, tensor(np.zeros((2, 1), "i")), weights).sum().backward()


class Residual(paddle.nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = paddle.nn.Linear(32, 32), inner

    def forward(self, x):
        hidden = self.first(x)
        return hidden + self.inner(hidden)


def fake_quantize(x):
    return F.nvfp4_dequantize(F.nvfp4_quantize(x, global_scale=0.01))


@needs_paddle_3
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("inner", ["linear", "block", "quantizer"])
def test_a_traced_model(inner, full_graph):
    layers = {"linear": NVFP4Linear(32, 32), "block": NVFP4MoE(32, 16, 4, 2)}
    model = paddle.jit.to_static(Residual(layers.get(inner, fake_quantize)), full_graph=full_graph)
    with pytest.raises((OSError, ValueError), match=f"{NO_GRADIENT}|moe_ops_.* has no grad op"):
        model(tensor(np.ones((2, 32), "f"))).sum().backward()
