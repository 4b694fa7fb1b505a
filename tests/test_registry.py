"""The operators as Paddle's registry runs them: in static graphs, with an unknown token count."""

import numpy as np
import paddle
import pytest
from tensors import DATA, assert_close, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")


def static(function, *shape):
    spec = paddle.static.InputSpec(list(shape), "float32")
    return paddle.jit.to_static(function, input_spec=[spec], full_graph=True)


def test_the_block(cpu):
    folder = DATA / "checkpoints/deepseek_v3_modelopt"
    expected = np.load(folder / "expected.npz")
    block = static(NVFP4MoE.from_pretrained(folder, 1), None, 256)
    for tokens in (3, 20):
        assert_close(
            block(tensor(expected["x"][:tokens])), expected["layer1.out"][:tokens], "float32"
        )


def test_the_quantizer(cpu):
    def round_trip(x):
        return F.nvfp4_dequantize(F.nvfp4_quantize(x))

    case = np.load(DATA / "quantizer/normal_fp32.npz")
    out = static(round_trip, None, case["x"].shape[1])(tensor(case["x"]))
    np.testing.assert_array_equal(out.numpy(), case["dequant"])
