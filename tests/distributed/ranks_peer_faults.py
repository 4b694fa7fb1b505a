"""One rank of the test in which the last rank fails the others. test_distributed.py starts it.

The rank itself is a child of this process, or the launcher would stop the others at its death.
"""

import os
import signal
import subprocess
import sys
import time

# Seconds. The others must not be blamed for coming a second apart.
TIMEOUT = 2 + int(os.environ["PADDLE_TRAINERS_NUM"])


def run_rank(fault):
    import paddle
    import pytest
    from expert_shares import Layer
    from tensors import captured

    from paddle_moe_ops.distributed import ExpertParallel, close_peer_memory

    group = paddle.distributed.init_parallel_env()
    last, layer = group.nranks - 1, Layer(group.nranks, 19)
    batch, own = layer.batch(group.rank, "random", 5, 4, "bfloat16"), layer.packed(group.rank)
    x, *routing = batch.tensors("bfloat16")
    silent = f"because rank {last} did not answer within {TIMEOUT} s"

    # A prefill that one rank leaves out spares the GPU, so the ranks can begin again.
    absent = ExpertParallel(group, 19, transport="peer_memory")
    if group.rank == last:
        time.sleep(TIMEOUT + 1)
    else:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=silent):
                absent.prefill(x, own, *routing)
    close_peer_memory(group)

    parallel = ExpertParallel(group, 19, transport="peer_memory")
    with captured(lambda: parallel.decode(x, own, *routing, capacity=8)) as replay:
        layer.check(replay(), batch, "bfloat16")
        if group.rank == last and fault == "killed":
            print("stopped as expected", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if group.rank == last:
            with pytest.raises(ValueError, match="the decode capacity is 4"):
                parallel.decode(x, own, *routing, capacity=4)
            paddle.device.synchronize()
        else:
            # If processes that share a GPU trap at the same moment, the driver may tell only some.
            time.sleep(group.rank)
            with pytest.raises((OSError, RuntimeError)):
                replay()
        cause = silent if fault == "killed" else "did not make the call that this rank made"
        with pytest.raises(RuntimeError, match=cause):
            parallel.decode(x, own, *routing, capacity=8)
        print("stopped as expected", flush=True)
        os._exit(0)  # Paddle cannot clean up after a trap


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        run_rank(os.environ["NVFP4_TEST_FAULT"])
    settings = os.environ | {"PADDLE_MOE_OPS_PEER_TIMEOUT": str(TIMEOUT)}
    command = [sys.executable, __file__, "rank"]
    output = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=False)
    assert "stopped as expected" in output.stdout, output.stdout
    print(f"rank {os.environ['PADDLE_TRAINER_ID']} of {os.environ['PADDLE_TRAINERS_NUM']} passed")
