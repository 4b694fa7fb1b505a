import numpy as np
import paddle
import pytest
import reference
from tensors import rounded, tensor

from paddle_moe_ops import functional as F

VOCABULARY = 40


def problem(experts=12, top_k=3, tokens=(7,)):
    rng = np.random.default_rng(experts)
    return (
        rounded(3 * rng.normal(size=(*tokens, experts)), "bfloat16"),
        rng.integers(0, VOCABULARY, tokens),
        rng.integers(0, experts, (VOCABULARY, top_k), np.int32),
    )


def expected_weights(logits, ids, scoring="sqrtsoftplus"):
    chosen = np.take_along_axis(reference.scores_of(logits, scoring), ids, -1) * (ids >= 0)
    return chosen / np.maximum(chosen.sum(-1, keepdims=True), 1e-30)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "ids_type"),
    [(1, 1, "float32", np.int32), (256, 6, "float32", np.int64), (1023, 32, "bfloat16", np.int32)],
)
def test_the_table_chooses_and_the_scores_weigh(device, scoring, experts, top_k, dtype, ids_type):
    logits, token_ids, table = problem(experts, top_k, (3, 23))
    inputs = tensor(logits, dtype), tensor(token_ids.astype(ids_type)), tensor(table)
    ids, weights = F.moe_hash_route(*inputs, scoring=scoring, routed_scaling_factor=1.5)
    assert (ids.dtype, weights.dtype) == (paddle.int32, paddle.float32)
    np.testing.assert_array_equal(ids.numpy(), table[token_ids])
    wanted = 1.5 * expected_weights(logits, table[token_ids], scoring)
    np.testing.assert_allclose(weights.numpy(), wanted, rtol=2e-5)


def test_what_is_out_of_range_adds_nothing(device):
    logits, token_ids, table = problem()
    token_ids[:] = [-1, VOCABULARY, 2**32 + 1, -(2**63), 0, 1, 2]
    table[0, 1], table[1, 0] = 12, -5
    ids, weights = F.moe_hash_route(tensor(logits, "float32"), tensor(token_ids), tensor(table))
    wanted = np.r_[np.full((4, 3), -1), table[:3]]
    wanted[4, 1] = wanted[5, 0] = -1
    np.testing.assert_array_equal(ids.numpy(), wanted)
    np.testing.assert_allclose(weights.numpy(), expected_weights(logits, wanted), rtol=2e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"token_ids": None}, TypeError, "token_ids must be a paddle.Tensor"),
        ({"token_ids": np.zeros(7, "f")}, TypeError, "token_ids must be int32 or int64"),
        ({"token_ids": np.zeros(6, "i")}, ValueError, r"token_ids must have shape \[7\]"),
        ({"table": np.zeros((5, 3), np.int64)}, TypeError, "table must be int32"),
        ({"table": np.zeros(5, "i")}, ValueError, r"table must have shape \[V, top_k\]"),
        ({"table": np.zeros((5, 13), "i")}, ValueError, "top_k must be 1 to 12"),
    ],
)
def test_refusals(device, change, error, message):
    logits, token_ids, table = problem()
    given = {"token_ids": token_ids, "table": table} | change
    given = {name: None if value is None else tensor(value) for name, value in given.items()}
    with pytest.raises(error, match=message):
        F.moe_hash_route(tensor(logits, "float32"), **given)


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_traced_with_an_unknown_token_count(cpu):
    logits, token_ids, table = problem()
    specs = [([None, 12], "float32"), ([None], "int64"), (table.shape, "int32")]
    specs = [paddle.static.InputSpec(*spec) for spec in specs]
    traced = paddle.jit.to_static(F.moe_hash_route, input_spec=specs, full_graph=True)
    ids, weights = traced(tensor(logits, "float32"), tensor(token_ids), tensor(table))
    np.testing.assert_array_equal(ids.numpy(), table[token_ids])
    np.testing.assert_allclose(weights.numpy(), expected_weights(logits, ids.numpy()), rtol=2e-5)
