"""Every operator in graphs of many sizes, on two streams and in two threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import numpy as np
import paddle
import pytest
from operators import OPERATORS, PACKED, Problem
from tensors import captured, overwrite

each_kernel_of_every_operator = pytest.mark.parametrize(
    ("name", "kernel"),
    [*((name, "narrow") for name in OPERATORS), *((name, "wide") for name in PACKED)],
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
