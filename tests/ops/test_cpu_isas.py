"""The CPU's NVFP4 kernel, in each instruction set."""

import numpy as np
import pytest
from isas import CPU_ISAS, NEEDS
from operators import PACKED, Problem
from reference import Weight, random_weight
from tensors import assert_close, nvfp4, tensor

from paddle_moe_ops import functional as F

SETTING = "PADDLE_MOE_OPS_FORCE_ISA"


@pytest.fixture(params=list(NEEDS))
def isa(cpu, request, monkeypatch):
    if request.param not in CPU_ISAS:
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv(SETTING, request.param)
    return request.param


def linear(x, weight):
    return F.nvfp4_linear(tensor(x), F.pack_weight(nvfp4(weight))).numpy()


def product(tokens, n=144, k=208):
    rng = np.random.default_rng(0)
    return rng.standard_normal((tokens, k), "f"), random_weight(rng, n, k, per_row=True)


def test_every_code_under_every_scale_decodes_exactly(isa):
    """Each place in a tile meets several codes, and each row of a quad every scale."""
    n, blocks = 512, 16
    codes = (np.arange(16 * blocks) * 17 // 16 + np.arange(n)[:, None]).astype(np.uint8) % 16
    scales = (np.arange(n)[:, None] + 5 * np.arange(blocks)) % 127  # from zero to 448
    weight = Weight(codes[:, ::2] | codes[:, 1::2] << 4, scales.astype(np.uint8), np.ones((), "f"))
    np.testing.assert_array_equal(linear(np.eye(16 * blocks, dtype="f"), weight).T, weight.decode())


@pytest.mark.parametrize("k", [16, 32, 48, 64, 80, 2064])  # every way to end a k-tile
@pytest.mark.parametrize("n", [16, 128, 272])
def test_sizes(isa, n, k):
    x, weight = product(7, n, k)
    assert_close(tensor(linear(x, weight)), x.astype(np.float64) @ weight.decode().T, "float32")


@pytest.mark.parametrize("name", PACKED)
def test_every_operator(isa, name):
    case = PACKED[name](Problem((1, 0, 9, 4)))
    case.check(case.run(*case.tensors()))


def test_a_token_has_the_same_bits_in_any_batch(isa):
    """The kernels take up to 6 tokens at a time, and then the rest."""
    x, weight = product(13)
    alone = np.vstack([linear(row[None], weight) for row in x])
    for tokens in range(2, 14):
        np.testing.assert_array_equal(linear(x[:tokens], weight), alone[:tokens])


def test_nan_does_not_reach_the_token_before(isa):
    """Whose last k-tile, if read whole, would run on into it."""
    x, weight = product(2, k=80)
    x[1] = np.nan
    np.testing.assert_array_equal(linear(x, weight)[:1], linear(x[:1], weight))


@pytest.mark.skipif(len(CPU_ISAS) < 2, reason="this CPU has one kernel")
def test_the_default_has_the_bits_of_every_kernel_with_fma(cpu, monkeypatch):
    x, weight = product(5)
    monkeypatch.delenv(SETTING, raising=False)
    default = linear(x, weight)
    for name in CPU_ISAS:
        monkeypatch.setenv(SETTING, name)
        assert np.array_equal(linear(x, weight), default) == (name != "portable")


def test_an_unknown_name(cpu, monkeypatch):
    monkeypatch.setenv(SETTING, "neon")
    with pytest.raises(RuntimeError, match=f"must be {' or '.join(CPU_ISAS)}, but is neon"):
        linear(*product(1))
