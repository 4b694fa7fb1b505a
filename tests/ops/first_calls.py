"""For test_concurrency.py: a process in which each kernel's first launch is captured."""

import paddle
from blocks import BLOCKS, Block
from operators import Problem, moe
from tensors import GPU, captured, tensor


def check_first_call(work, check):
    with captured(work) as replay:
        for _ in range(3):
            check(replay())
    check(work())


def check_moe(sizes):
    case = moe(Problem(sizes))
    inputs = case.tensors()
    check_first_call(lambda: case.run(*inputs), case.check)


def check_block(tokens):
    block = Block("bfloat16", **BLOCKS["float shared"])
    x = block.tokens(tokens)
    given = tensor(x, "bfloat16")
    check_first_call(lambda: block.layer(given), lambda out: block.check(out, x))


if __name__ == "__main__":
    paddle.set_device(GPU)
    check_moe((1, 0, 1))
    check_moe((5, 0, 9))
    check_block(1)
    check_block(40)
