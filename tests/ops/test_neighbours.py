"""Operators beside other people's kernels.

One that starts early and never waits still reads all of an operator's result. One that holds
multiprocessors neither stops an operator nor changes its bits.
"""

import ctypes
from pathlib import Path

import numpy as np
import paddle
import pytest
from blocks import BLOCKS, ONE_LAUNCH, Block
from operators import OPERATORS, PACKED, Problem
from paddle.device.cuda.graphs import CUDAGraph
from reference import random_experts, random_routing, random_weight
from tensors import GPU, captured, dirty_memory, nvfp4, overwrite, pack, tensor
from variants import VARIANTS, Layer

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops._build import architectures, compiler

every_operator = pytest.mark.parametrize(
    ("name", "kernel"),
    [*((name, "") for name in OPERATORS), *((name, "prefill") for name in PACKED)],
    indirect=["kernel"],
)
few_and_many_tokens = pytest.mark.parametrize("sizes", [(1, 0, 2), (200, 90, 310)])
every_kind_of_block = pytest.mark.parametrize(
    "name", ["groups", "float shared, gate", "many experts", "w4a4"]
)
# Their kernels run in clusters, which need up to 8 free multiprocessors in one GPC.
IN_CLUSTERS = ("router_logits", "float_linear")


def build(name, tmp_path_factory):
    if GPU is None or not compiler.nvcc():
        pytest.skip("needs a GPU and nvcc")
    source = Path(__file__).parents[1] / "native" / f"{name}.cu"
    path = tmp_path_factory.mktemp("neighbour") / f"{name}.so"
    flags = ["-std=c++17", *architectures.flags([80, 90]), "-shared", "-Xcompiler=-fPIC"]
    compiler.run(compiler.nvcc(), *flags, source, "-o", path)
    return ctypes.CDLL(str(path))


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    library = build("hasty_copy", tmp_path_factory)
    if library.major_version() < 9:
        pytest.skip("no kernel starts early before Hopper")
    return library


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    library = build("hold", tmp_path_factory)
    assert library.set_up() == 0
    return library


def current_stream():
    stream = paddle.device.current_stream().stream_base
    handle = stream.cuda_stream if paddle.is_compiled_with_cuda() else stream.raw_stream
    return ctypes.c_void_p(handle)


def launch(function, *tensors):
    size = int(np.prod(tensors[0].shape)) * tensors[0].element_size()
    addresses = (ctypes.c_void_p(t.data_ptr()) for t in tensors)
    assert function(*addresses, ctypes.c_long(size), current_stream()) == 0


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


@few_and_many_tokens
@every_operator
def test_every_operator(neighbour, name, kernel, sizes):
    case = OPERATORS[name](Problem(sizes))
    inputs = case.tensors()
    assert stale_share(neighbour, lambda: case.run(*inputs)) == 0


@pytest.mark.parametrize("tokens", [1, 4, 40, 2000])
@every_kind_of_block
def test_whole_blocks(gpu, neighbour, name, tokens):
    block = Block("bfloat16", **BLOCKS[name])
    x = tensor(block.tokens(tokens), "bfloat16")
    assert stale_share(neighbour, lambda: block.layer(x)) == 0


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


def run_beside(holder, held, work, limit_ms=1000):
    """The result of `work`, and whether it finished while `held` multiprocessors were taken.

    `work` must have run before, and the allocator must have room for it: loading a kernel or
    allocating memory may wait for the whole device. The limit only keeps a failure from hanging.
    """
    paddle.device.synchronize()
    assert holder.hold(held, limit_ms) == 0
    try:
        out = work()
    finally:
        assert holder.release_after(current_stream()) == 0
    return out, not holder.timed_out()


def assert_equal(out, alone):
    np.testing.assert_array_equal(out.numpy(), alone.numpy())


def check_progress(holder, work, assert_same_bits=assert_equal, in_clusters=False):
    alone = work()
    blank = tensor(np.full(alone.shape, 77, alone.numpy().dtype))
    # Not `captured`, whose replays wait for the whole device.
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        replayed = work()
    finally:
        graph.capture_end()
    try:
        graph.replay()
        paddle.device.synchronize()
        total = holder.multiprocessors()
        for held in (20,) if in_clusters else (20, total - 2, total - 1):
            dirty_memory()  # which also leaves the allocator its room
            overwrite(replayed, blank)
            for how, run in {"a call": work, "a graph": lambda: graph.replay() or replayed}.items():
                out, finished = run_beside(holder, held, run)
                assert finished, f"{how} waited for a neighbour on {held} of {total}"
                assert_same_bits(out, alone)
    finally:
        graph.reset()


def test_the_neighbour_does_hold(gpu, holder):
    case = OPERATORS["moe"](Problem((1, 0, 2)))
    inputs = case.tensors()
    case.run(*inputs)
    _, finished = run_beside(holder, holder.multiprocessors(), lambda: case.run(*inputs), 50)
    assert not finished


@few_and_many_tokens
@every_operator
def test_progress_of_every_operator(holder, name, kernel, sizes):
    case = OPERATORS[name](Problem(sizes))
    inputs = case.tensors()
    check_progress(holder, lambda: case.run(*inputs), case.assert_same_bits, name in IN_CLUSTERS)


@pytest.mark.parametrize("tokens", [1, 4, 40, 300])
@every_kind_of_block
def test_progress_of_whole_blocks(gpu, holder, name, tokens):
    block = Block("bfloat16", **BLOCKS[name])
    x = tensor(block.tokens(tokens), "bfloat16")
    one_launch = name in ONE_LAUNCH and tokens <= 4
    check_progress(holder, lambda: block.layer(x), in_clusters=not one_launch)


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("variant", ["silu", "w4a4"])
def test_progress_of_the_gemv_kernel(gpu, holder, launches, variant, tokens):
    """Its first GEMM takes several rounds, in each share that a block adopts too."""
    layer = Layer((32, 80, 1040), **VARIANTS[variant])
    x = tensor(layer.input("bfloat16", tokens), "bfloat16")
    routing = [tensor(array) for array in random_routing(layer.rng, tokens, 32, 8)]
    check_progress(
        holder, lambda: F.fused_moe(x, layer.packed, *routing, precision=layer.precision)
    )
    launches.assert_only("GEMV")


@pytest.mark.parametrize("tokens", [1, 2, 8, 32])
def test_progress_where_blocks_share_a_sum(holder, kernel, tokens):
    """Qwen3-30B's experts, and so few of them that the decode kernel cuts k between blocks."""
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 16, 2048, 768))
    x = tensor(rng.standard_normal((tokens, 2048), "f"), "bfloat16")
    ids, weights = map(tensor, random_routing(rng, tokens, 16, 8))
    check_progress(holder, lambda: F.fused_moe(x, experts, ids, weights))
