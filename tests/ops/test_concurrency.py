"""Every operator in graphs of many sizes, on two streams and in two threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Barrier

import numpy as np
import paddle
import pytest
import reference
from blocks import BLOCKS, Block
from operators import OPERATORS, PACKED, Problem
from paddle.device.cuda.graphs import CUDAGraph
from reference import random_experts, random_routing
from tensors import assert_close, captured, floats, overwrite, pack, rounded, tensor

from paddle_moe_ops import functional as F

each_kernel_of_every_operator = pytest.mark.parametrize(
    ("name", "kernel"),
    [*((name, "decode") for name in OPERATORS), *((name, "prefill") for name in PACKED)],
    indirect=["kernel"],
)


def random_case(name, tokens, seed):
    rng = np.random.default_rng([tokens, seed])
    sizes = rng.multinomial(tokens, rng.dirichlet([0.5] * 4))
    return OPERATORS[name](Problem(tuple(sizes.tolist()), seed=seed))


@each_kernel_of_every_operator
def test_graphs_of_each_size_replay_in_any_order(name, kernel):
    batches = [1 << bits for bits in range(9)]
    # A graph holds no reference to the weights and inputs whose addresses it has.
    cases = {tokens: random_case(name, tokens, 0) for tokens in batches}
    inputs = {tokens: case.tensors() for tokens, case in cases.items()}
    with ExitStack() as graphs:
        replays = {
            t: graphs.enter_context(captured(lambda t=t: cases[t].run(*inputs[t]))) for t in batches
        }
        for seed, tokens in enumerate(
            np.random.default_rng(0).permutation(2 * batches).tolist(), 1
        ):
            new = random_case(name, tokens, seed)
            fresh = new.tensors()
            for target, source in zip(inputs[tokens], fresh, strict=True):
                overwrite(target, source)
            out = replays[tokens]()
            new.assert_same_bits(out, new.run(*fresh))
        new.check(out)


def two_cases(name):
    """Each with its inputs, and its checked result when it runs alone."""
    for seed, tokens in enumerate([5, 90]):
        case = random_case(name, tokens, seed)
        inputs = case.tensors()
        alone = case.run(*inputs)
        case.check(alone)
        yield case, inputs, alone


@each_kernel_of_every_operator
def test_two_streams(gpu, name, kernel):
    jobs, outs = list(two_cases(name)), []
    streams = [paddle.device.Stream(gpu) for _ in jobs]
    for _ in range(8):
        for stream, (case, inputs, alone) in zip(streams, jobs, strict=True):
            with paddle.device.stream_guard(stream):
                outs.append((case, case.run(*inputs), alone))
    paddle.device.synchronize()
    for case, out, alone in outs:
        case.assert_same_bits(out, alone)


@pytest.mark.parametrize("name", OPERATORS)
def test_two_threads(device, name):
    jobs, together = list(two_cases(name)), Barrier(2, timeout=20)

    def repeat(job):
        case, inputs, _ = job
        outs = []
        for _ in range(8):
            together.wait()
            outs.append(case.run(*inputs))
        return outs

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(repeat, jobs))
    for (case, _, alone), outs in zip(jobs, results, strict=True):
        for out in outs:
            case.assert_same_bits(out, alone)


@pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 7168), (8, 8192), (40, 16384), (128, 2048), (700, 512)]
)
def test_replay_with_new_routing(gpu, tokens, hidden):
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 12, hidden, 128)
    packed = pack(experts)
    x = tensor(np.zeros((tokens, hidden)), "bfloat16")
    logits = tensor(np.zeros((tokens, 12), np.float32))

    def work():
        return F.fused_moe(x, packed, *F.moe_route(logits, 3, renormalize=False))

    with captured(work) as replay:
        for skew in (0, 2, 5):
            new_x = rounded(rng.normal(size=x.shape), "bfloat16")
            new_logits = (rng.normal(size=logits.shape) + skew * rng.normal(size=12)).astype("f")
            overwrite(x, tensor(new_x, "bfloat16"))
            overwrite(logits, tensor(new_logits))
            routing = reference.route(new_logits, 3, "softmax", 0, 1, 1)
            out = replay()
            assert_close(out, reference.moe(new_x, experts, *routing), "bfloat16")
            np.testing.assert_array_equal(floats(out), floats(work()))


def test_replay_of_the_quantizer(gpu):
    weight = reference.random_weight(np.random.default_rng(0), 64, 64)
    weight.codes[:, ::8], weight.scales[0, 0] = 7, 0x7E  # each scale is what quantizing would find
    x = tensor(np.zeros((64, 64), np.float32))
    with captured(lambda: F.nvfp4_dequantize(F.nvfp4_quantize(x))) as replay:
        overwrite(x, tensor(weight.decode()))
        np.testing.assert_allclose(replay().numpy(), weight.decode(), rtol=1e-6)


@pytest.mark.parametrize("tokens", [4, 600])
def test_two_streams_share_the_weights(gpu, tokens):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 32, 4096, 1024))
    batches = [
        (
            tensor(rng.normal(size=(tokens, 4096)), "float16"),
            experts,
            *map(tensor, random_routing(rng, tokens, 32, 8)),
        )
        for _ in range(2)
    ]
    alone = [F.fused_moe(*batch).numpy() for batch in batches]
    streams, outs = [paddle.device.Stream(gpu) for _ in batches], []
    for _ in range(20):
        for stream, batch in zip(streams, batches, strict=True):
            with paddle.device.stream_guard(stream):
                outs.append(F.fused_moe(*batch))
    paddle.device.synchronize()
    for i, out in enumerate(outs):
        np.testing.assert_array_equal(out.numpy(), alone[i % 2])


def job(kind, seed):
    """A call of that kernel which fills the GPU."""
    if kind == "GEMV block":
        block = Block("bfloat16", **BLOCKS["float shared"], hidden=2048)
        x = tensor(block.tokens(1 + seed), "bfloat16")
        return lambda: block.layer(x)
    rng, tokens = np.random.default_rng(seed), 1 if kind == "GEMV" else 8
    x = tensor(rng.standard_normal((tokens, 2048), "f"), "bfloat16")
    experts, routing = pack(random_experts(rng, 16, 2048, 768)), random_routing(rng, tokens, 16, 8)
    ids, weights = map(tensor, routing)
    return lambda: F.fused_moe(x, experts, ids, weights)


@pytest.mark.parametrize("how", ["calls", "graphs"])
@pytest.mark.parametrize(
    "kinds",
    [("GEMV", "GEMV"), ("GEMV", "decode"), ("decode", "decode"), ("GEMV block", "GEMV block")],
    ids=" and ".join,
)
def test_two_kernels_share_the_gpu(gpu, launches, kinds, how):
    """Each may get only some of the multiprocessors, and must keep to its own signals."""
    jobs = [job(kind, seed) for seed, kind in enumerate(kinds)]
    alone = [floats(work()) for work in jobs]
    launches.assert_only(*kinds)
    streams, graphs, outs = [paddle.device.Stream(gpu) for _ in jobs], [], [[], []]
    with ExitStack() as cleanup:
        if how == "graphs":
            for stream, work, results in zip(streams, jobs, outs, strict=True):
                # Not `captured`, whose replays wait for the whole device.
                graphs.append(graph := CUDAGraph())
                with paddle.device.stream_guard(stream):
                    graph.capture_begin()
                    try:
                        results += [work() for _ in range(25)]
                    finally:
                        graph.capture_end()
                cleanup.callback(graph.reset)
        for _ in range(25):
            for index, stream in enumerate(streams):
                with paddle.device.stream_guard(stream):
                    if graphs:
                        graphs[index].replay()
                    else:
                        outs[index].append(jobs[index]())
        paddle.device.synchronize()
        for results, expected in zip(outs, alone, strict=True):
            for out in results:
                np.testing.assert_array_equal(floats(out), expected)


def test_the_first_call_of_a_process_may_be_captured(gpu):
    """It allocates and clears the memory through which blocks signal, which no graph may record."""
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("first_calls.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
