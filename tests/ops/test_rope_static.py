"""Both forms of RoPE in static graphs, with an unknown number of tokens."""

import numpy as np
import paddle
import pytest
import reference_rope as reference
from paddle.static import InputSpec
from programs import run_elsewhere
from reference_rope import assert_same_bits, random
from tensors import floats, tensor

from paddle_moe_ops import functional as F

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")

RNG = np.random.default_rng(0)
X, CACHE = random(RNG, "float32", 20, 96), random(RNG, "float32", 30, 16)
POSITIONS = RNG.integers(-1, 30, 20)
SPECS = [InputSpec([None, 96], "float32", "x"), InputSpec([None], "int64", "positions")]


class Projections(paddle.nn.Layer):
    """Paddle's own operators come before each rotation, and after it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", tensor(CACHE))

    def forward(self, x, positions):
        alone, query, key, fused = 2 * x, 4 * x, 8 * x, 16 * x
        before = alone + 1
        F.fused_partial_rope_(alone, positions, self.cache, head_dim=32)
        F.fused_partial_rope_(query, positions, self.cache, head_dim=32, key=key)
        F.fused_partial_rope_(
            fused, positions, self.cache, head_dim=32, num_heads=1, key=fused, key_start=32
        )
        return before, alone, -query, key + key, fused


def expected_projections(tokens):
    x = X[:tokens]
    out = reference.serving(x, POSITIONS[:tokens], CACHE, "float32", head_dim=32)
    return [2 * x + 1, 2 * out, -4 * out, 16 * out, 16 * out]


@pytest.mark.parametrize("full_graph", [True, False])
def test_in_place(cpu, full_graph):
    specs = SPECS if full_graph else None
    layer = paddle.jit.to_static(Projections(), input_spec=specs, full_graph=full_graph)
    for tokens in (1, 20):
        outputs = layer(tensor(X[:tokens]), tensor(POSITIONS[:tokens]))
        np.testing.assert_array_equal(list(map(floats, outputs)), expected_projections(tokens))


def test_in_place_on_the_callers_tensor(cpu):
    def rotate(x, positions, cache):
        F.fused_partial_rope_(x, positions, cache, head_dim=32)

    x = tensor(X)
    paddle.jit.to_static(rotate, full_graph=True)(x, tensor(POSITIONS), tensor(CACHE))
    assert_same_bits(floats(x), reference.serving(X, POSITIONS, CACHE, "float32", head_dim=32))


def test_a_key_of_no_heads(cpu):
    def rotate(x, positions, key, cache):
        F.fused_partial_rope_(x, positions, cache, head_dim=32, key=key)

    specs = [*SPECS, InputSpec([None, 0], "float32"), InputSpec(CACHE.shape, "float32")]
    x, *rest = map(tensor, (X, POSITIONS, X[:, :0], CACHE))
    paddle.jit.to_static(rotate, input_spec=specs, full_graph=True)(x, *rest)
    assert_same_bits(floats(x), reference.serving(X, POSITIONS, CACHE, "float32", head_dim=32))


def test_a_slice_is_refused(cpu):
    def rotate(x, positions, cache):
        F.fused_partial_rope_(x[:, 32:], positions, cache, head_dim=32)
        return x

    with pytest.raises(ValueError, match="is a viewed Tensor"):
        paddle.jit.to_static(rotate, full_graph=True)(*map(tensor, (X, POSITIONS, CACHE)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_forward_and_backward(cpu, dtype):
    specs = [InputSpec([None, None, 3, 24], dtype), *2 * [InputSpec([1, None, 1, 16], dtype)]]
    static = paddle.jit.to_static(F.fused_partial_rope, input_spec=specs, full_graph=True)
    for batch, length in ((1, 2), (3, 7)):
        x, grad = random(RNG, dtype, 2, batch, length, 3, 24)
        cos, sin = random(RNG, dtype, 2, 1, length, 1, 16)
        leaf = tensor(x, dtype)
        leaf.stop_gradient = False
        out = static(leaf, tensor(cos, dtype), tensor(sin, dtype))
        out.backward(tensor(grad, dtype))
        assert_same_bits(floats(out), reference.forward(x, cos, sin, dtype))
        assert_same_bits(floats(leaf.grad), reference.backward(grad, cos, sin, dtype))
    (inferred,) = paddle.utils.flatten(static.outputs)
    assert (inferred.shape, inferred.dtype) == ([-1, -1, 3, 24], static.inputs[0].dtype)


class BothForms(Projections):
    def forward(self, x, positions):
        heads = x.reshape([1, -1, 3, 32])
        out = F.fused_partial_rope(heads, heads[:, :, :1, :16], heads[:, :, 1:2, :16])
        return *super().forward(x, positions), out


def test_a_saved_layer_runs_in_a_fresh_process(cpu, tmp_path):
    paddle.jit.save(BothForms(), str(tmp_path / "model"), input_spec=SPECS)
    process = run_elsewhere(tmp_path, X, POSITIONS)
    assert process.returncode == 0, process.stderr
    expected = []
    for tokens in (1, 20):
        heads = X[:tokens].reshape(1, -1, 3, 32)
        out = reference.forward(heads, heads[:, :, :1, :16], heads[:, :, 1:2, :16], "float32")
        expected += [*expected_projections(tokens), out]
    for out, wanted in zip(np.load(tmp_path / "outputs.npz").values(), expected, strict=True):
        np.testing.assert_array_equal(out, wanted)


class Guarded(Projections):
    def forward(self, x, positions):
        query = 2 * x
        if x.shape[0] > 0:
            F.fused_partial_rope_(query, positions, self.cache, head_dim=32)
        return query + 1, positions + 1


def test_a_rotation_under_a_traced_condition_is_refused(cpu, tmp_path):
    with pytest.raises(ValueError, match="cannot be traced inside an `if`"):
        paddle.jit.save(Guarded(), str(tmp_path / "model"), input_spec=SPECS)
