"""A kernel that starts early and never waits still reads all of an operator's result."""

import ctypes
from pathlib import Path

import numpy as np
import paddle
import pytest
from operators import OPERATORS, PACKED, Problem
from reference import random_experts, random_routing, random_weight
from tensors import GPU, captured, nvfp4, overwrite, pack, tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops._build import compiler


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    if GPU is None or not compiler.nvcc():
        pytest.skip("needs a GPU and nvcc")
    source = Path(__file__).parents[1] / "native" / "hasty_copy.cu"
    path = tmp_path_factory.mktemp("neighbour") / "hasty_copy.so"
    compiler.run(compiler.nvcc(), "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", source, "-o", path)
    library = ctypes.CDLL(str(path))
    if library.major_version() < 9:
        pytest.skip("no kernel starts early before Hopper")
    return library


def launch(function, *tensors):
    stream = paddle.device.current_stream().stream_base
    handle = stream.cuda_stream if paddle.is_compiled_with_cuda() else stream.raw_stream
    size = int(np.prod(tensors[0].shape)) * tensors[0].element_size()
    assert function(*map(ctypes.c_void_p, [*(t.data_ptr() for t in tensors), size, handle])) == 0


def stale_share(neighbour, work):
    """The largest share of the bytes that the neighbour read before they were written.

    In a graph, since eager launches are too far apart to overlap.
    """
    (copy,) = _native.call("copy", {"x": work()})
    blank = tensor(np.full(copy.shape, 77, copy.numpy().dtype))

    def both():
        launch(neighbour.hasty_copy, out := work(), copy)
        return out

    shares = []
    with captured(both) as replay:
        for _ in range(4):
            overwrite(replay(), blank)
            written = replay().numpy().view(np.uint8)
            shares.append((copy.numpy().view(np.uint8) != written).mean())
    return max(shares)


def test_the_neighbour_does_start_early(gpu, neighbour):
    out = tensor(np.zeros(4096, np.uint8))
    assert stale_share(neighbour, lambda: launch(neighbour.write_late, out) or out) > 0.5


@pytest.mark.parametrize("sizes", [(1, 0, 2), (200, 90, 310)])
@pytest.mark.parametrize(
    ("name", "kernel"),
    [*((name, "") for name in OPERATORS), *((name, "prefill") for name in PACKED)],
    indirect=["kernel"],
)
def test_every_operator(neighbour, name, kernel, sizes):
    case = OPERATORS[name](Problem(sizes))
    inputs = case.tensors()
    assert stale_share(neighbour, lambda: case.run(*inputs)) == 0


def test_a_qkv_projection(gpu, neighbour):
    rng = np.random.default_rng(0)
    weight = F.pack_weight(nvfp4(random_weight(rng, 3584, 2560)))
    x = tensor(rng.standard_normal((1200, 2560), "f"), "bfloat16")
    assert stale_share(neighbour, lambda: F.nvfp4_linear(x, weight)) == 0


def test_a_decode_step(gpu, neighbour):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 64, 2560, 768))
    x = tensor(rng.standard_normal((8, 2560), "f"), "bfloat16")
    ids, weights = map(tensor, random_routing(rng, 8, 64, 6))
    assert stale_share(neighbour, lambda: F.fused_moe(x, experts, ids, weights)) == 0
