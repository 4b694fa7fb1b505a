"""One rank of the tensor-parallel test. test_distributed.py starts it, and so can you:

PYTHONPATH=.:tests/support python -m paddle.distributed.launch --gpus 0,1 \\
    tests/distributed/ranks_tensor_parallel.py
"""

import copy
from dataclasses import asdict
from unittest import mock

import numpy as np
import paddle
import pytest
from collective_graphs import CAN_CAPTURE, check_graphs
from files import CHECKPOINTS, COMPOSED, expected_of
from reference_fp8 import expected_once_loaded
from reference_w4a8 import PROMISE
from tensors import GPU, HALF_TYPES, W4A4_TOLERANCE, assert_close, floats, relative_error, tensor
from w4a8_devices import has_w4a8

from paddle_moe_ops.distributed import agreement
from paddle_moe_ops.nn import NVFP4MoE


def check_against_transformers(group):
    # I = 192 is 12 blocks, which 8 ranks split unevenly. DeepSeek has a shared expert.
    for name in ("qwen3_moe_modelopt_i192_split", "deepseek_v3_modelopt", "qwen3_moe_ct"):
        layer, expected = expected_of(name)
        block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, tp_group=group)
        assert block.experts.intermediate_size < block.config.intermediate_size
        for dtype in HALF_TYPES:
            assert_close(block(tensor(expected["x"], dtype)), expected["out"], dtype)
        assert block(tensor(expected["x"][:0], "bfloat16")).shape[0] == 0

        fresh = NVFP4MoE(**asdict(block.config), tp_group=group)
        fresh.set_state_dict(copy.deepcopy(block).state_dict())
        assert_close(fresh(tensor(expected["x"], "bfloat16")), expected["out"], "bfloat16")


def check_every_family(group):
    """Their experts are two blocks wide, so they take a group of two."""
    for name in (
        sorted(folder.name for folder in CHECKPOINTS.iterdir()) if group.nranks == 2 else ()
    ):
        layer, expected = expected_once_loaded(name)
        x, out = expected["x"], expected.get("out_nvfp4", expected["out"])
        if name in COMPOSED and paddle.device.get_device() != "cpu":
            continue
        if name != "qwen3_moe_bf16":  # which has no output for quantized weights
            block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, tp_group=group)
            assert_close(block(tensor(x, "float16")), out, "float16")
            if has_w4a8():
                options = {"precision": "w4a8", "tp_group": group}
                block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **options)
                assert 0.01 < relative_error(floats(block(tensor(x, "float16"))), out) < PROMISE
        if "out_w4a4" in expected:
            options = {"precision": "w4a4", "tp_group": group}
            block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **options)
            out = block(tensor(x, "float16"))
            assert_close(out, expected["out_w4a4"], "float16", tolerance=W4A4_TOLERANCE)


def check_an_uneven_split_of_floats(group):
    """11 blocks, and a shared MLP one and a half experts wide, against a single rank."""
    rng = np.random.default_rng(0)
    router, x = rng.normal(size=(2, 64, 4)).astype("f")
    gate, up, down = rng.normal(scale=0.1, size=(3, 4, 64, 176)).astype("f")
    shared = rng.normal(scale=0.1, size=(3, 64, 272)).astype("f")
    whole, part = (
        NVFP4MoE.from_float(
            router,
            gate,
            up,
            down.swapaxes(1, 2),
            2,
            shared_experts=(shared[0], shared[1], shared[2].T),
            tp_group=ranks,
        )
        for ranks in (None, group)
    )
    x = tensor(x.T, "bfloat16")
    assert_close(part(x), floats(whole(x)), "bfloat16")


def check_batch_invariance(group):
    """On the CPU in float32, whose rounding does not hide the order of the sum over the ranks."""
    name, dtype = "deepseek_v3_modelopt", "float32" if GPU is None else "bfloat16"
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(
        CHECKPOINTS / name, layer, tp_group=group, batch_invariant=True
    )
    x, rng = expected["x"], np.random.default_rng(0)
    for half in HALF_TYPES:
        assert_close(block(tensor(x, half)), expected["out"], half)
    whole = floats(block(tensor(x, dtype)))
    for shape in ((), (1,), (2, 3), (700,)):
        rows = rng.integers(len(x), size=shape)
        np.testing.assert_array_equal(floats(block(tensor(x[rows], dtype))), whole[rows])
    if GPU is None:  # autograd would run Paddle's own kernels
        wanting = tensor(x)
        wanting.stop_gradient = False
        with pytest.raises(OSError, match="paddle_moe_ops has no gradient for"):
            block(wanting).sum().backward()


def check_refusals(group):
    with pytest.raises(ValueError, match=f"{group.nranks} ranks, but .* 16 has only 1 blocks"):
        NVFP4MoE(32, 16, 4, 2, tp_group=group)
    with pytest.raises(TypeError, match="tp_group must be of type Group, but is int"):
        NVFP4MoE(32, 16, 4, 2, tp_group=2)


def check_disagreements(group):
    """The last rank differs. Every rank raises, and the group stays usable."""
    last = group.nranks - 1

    def call(dtype="bfloat16", tokens=3, top_k=2, **options):
        block = NVFP4MoE(32, 128, 4, top_k, tp_group=group, **options)
        return block, block(tensor(np.ones((tokens, 32)), dtype))

    differences = ("dtype", "float16"), ("tokens", 5), ("tokens", 0), ("top_k", 1)
    for name, value in (*differences, ("batch_invariant", True)):
        with pytest.raises(ValueError, match=f"agree on {name}, .* rank {last} has {value}"):
            call(**{name: value} if group.rank == last else {})

    # As if the backend were a GPU's, on which only the first call is checked.
    with mock.patch.object(agreement, "is_gloo", return_value=False):
        block, _ = call()
    with mock.patch.object(agreement, "all_gather", side_effect=AssertionError("a host sync")):
        assert block(tensor(np.ones((7, 32)), "bfloat16")).shape == [7, 32]


if __name__ == "__main__":
    world = paddle.distributed.init_parallel_env()
    for check in (
        check_against_transformers,
        check_every_family,
        check_an_uneven_split_of_floats,
        check_batch_invariance,
        check_refusals,
        check_disagreements,
    ):
        check(world)
    if CAN_CAPTURE:
        check_graphs(world, "tp_group", 0)
    print(f"rank {world.rank} of {world.nranks} passed")
