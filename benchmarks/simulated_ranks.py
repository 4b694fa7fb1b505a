"""Time expert parallelism with its ranks simulated on one GPU. That says nothing of NVLink.

Each rank has a stream and an equal share of the multiprocessors. Peer memory is timed beside one
fused_moe of all the experts and tokens, and beside the stages of the collectives, with a copy
kernel for each all-to-all. Neither transport's wait for the host in prefill is counted.
Needs a Hopper GPU, Paddle and PyTorch.
"""

import os

# Ranks that shared a hardware queue would wait for each other. CUDA reads this as it starts.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
os.environ.setdefault("PADDLE_MOE_OPS_PEER_TIMEOUT", "5")

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import paddle
import torch
from ours import Ours, to_paddle, to_torch, torch_stream
from problem import DEVICE, Batch, Shape, Weight, random_batch, random_layer, reference, shape_named
from timing import time_replays
from worker import CHECKED_ROWS, TOLERANCES

from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed.dispatcher import Dispatcher
from paddle_moe_ops.distributed.peer_memory import PeerMemory
from paddle_moe_ops.distributed.peer_moe import peer_moe
from paddle_moe_ops.functional._inplace import empty_like

MOST_DECODE_TOKENS = 128
Tensors = list[paddle.Tensor]


def aliased(rows: paddle.Tensor) -> torch.Tensor:
    """The memory of a matrix of 16-bit values, as 16-byte ones."""
    layout = {"shape": (rows.shape[0], rows.shape[1] // 8), "typestr": "<c16", "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=layout | {"data": (rows.data_ptr(), False)})
    return torch.as_tensor(memory, device=DEVICE)


class Ranks:
    def __init__(self, count: int) -> None:
        self.count = count
        self.streams = [paddle.device.Stream() for _ in range(count)]
        self.lanes = [torch_stream(stream) for stream in self.streams]
        self.memories = [PeerMemory(rank, count) for rank in range(count)]
        for memory, other in itertools.product(self.memories, repeat=2):
            memory.native.map_in_process(other.native)

    @contextmanager
    def as_rank(self, rank: int) -> Iterator[None]:
        share = torch.cuda.get_device_properties().multi_processor_count // self.count
        with (
            mock.patch.dict(os.environ, PADDLE_MOE_OPS_FORCE_MULTIPROCESSORS=str(share)),
            paddle.device.stream_guard(self.streams[rank]),
            torch.cuda.stream(self.lanes[rank]),
        ):
            yield

    def each(self, work: Callable[[int], Any]) -> list[Any]:
        results = []
        for rank in range(self.count):
            with self.as_rank(rank):
                results.append(work(rank))
        return results

    def all_to_all(self, sent: Tensors, sizes: np.ndarray) -> Tensors:
        """`sizes[s, r]` rows go from s to r. Each receiver runs one kernel, once all have sent."""
        ready = [lane.record_event() for lane in self.lanes]
        parts = [aliased(rows).split(own.tolist()) for rows, own in zip(sent, sizes, strict=True)]

        def receive(rank: int) -> paddle.Tensor:
            for event in ready:
                self.lanes[rank].wait_event(event)
            rows = empty_like(sent[0], [int(sizes[:, rank].sum()), sent[0].shape[1]])
            torch.cat([part[rank] for part in parts], out=aliased(rows))
            return rows

        return self.each(receive)

    def time(self, work: Callable[[], tuple[Tensors, object]]) -> tuple[float, torch.Tensor]:
        """One graph holds all ranks. `work` also returns what must outlive its replays."""
        graph, origin = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(origin):
            graph.capture_begin(capture_error_mode="relaxed")
            for lane in self.lanes:
                lane.wait_stream(origin)
            outs, _held = work()
            for lane in self.lanes:
                origin.wait_stream(lane)
            graph.capture_end()
        microseconds = time_replays(graph.replay)
        return microseconds, torch.cat([to_torch(out.numpy()) for out in outs])


class Cell:
    """Each rank brings an equal part of `batch`."""

    def __init__(
        self, ranks: Ranks, shape: Shape, packs: list[F.PackedExperts], batch: Batch, precision: str
    ) -> None:
        self.ranks, self.tokens = ranks, len(batch.x) // ranks.count
        self.options = {"num_experts": shape.experts, "precision": precision}
        self.decode = self.tokens <= MOST_DECODE_TOKENS
        self.operands = []
        for rank, pack in enumerate(packs):
            x, *routing = map(
                to_paddle, batch.rows(slice(rank * self.tokens, (rank + 1) * self.tokens))
            )
            self.operands.append((x, pack, *routing))
        owners = (batch.ids // (shape.experts // ranks.count)).cpu().numpy()
        visits = (owners[..., None] == np.arange(ranks.count)).any(axis=1)
        self.counts = visits.reshape(ranks.count, self.tokens, -1).sum(axis=1)

    def peer_memory(self) -> tuple[Tensors, object]:
        call = {"layer": 0, "capacity": self.tokens, "decode": self.decode, **self.options}
        return self.ranks.each(
            lambda r: peer_moe(self.ranks.memories[r], *self.operands[r], **call)[0]
        ), None

    def stages(self) -> tuple[Tensors, object]:
        ranks = self.ranks
        sizes = np.full_like(self.counts, self.tokens) if self.decode else self.counts.clip(1)
        run = Dispatcher.run_masked if self.decode else Dispatcher.run
        own = ranks.each(lambda r: Dispatcher(*self.operands[r], ranks=ranks.count, **self.options))
        sent = ranks.each(lambda r: own[r].dispatch(sizes[r].tolist()))
        received = ranks.all_to_all(sent, sizes)
        sums = ranks.each(lambda r: run(own[r], received[r]))
        returned = ranks.all_to_all(sums, sizes.T)
        return ranks.each(lambda r: own[r].combine(returned[r])), (
            own,
            sent,
            received,
            sums,
            returned,
        )


def share_of(weight: Weight, rank: int, ranks: int) -> Weight:
    parts = weight.codes, weight.scales, weight.global_scale
    return Weight(*(part.chunk(ranks)[rank] for part in parts))


def measure(name: str, groups: list[Ranks], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    shape = shape_named(name)
    weights = random_layer(shape)
    whole = Ours(shape, *weights, args.precision)
    for ranks in groups:
        shares = ([share_of(w, rank, ranks.count) for w in weights] for rank in range(ranks.count))
        packs = [Ours(shape, *share, args.precision).experts for share in shares]
        for tokens in args.tokens:
            batch = random_batch(shape, ranks.count * tokens)
            rows = torch.linspace(0, len(batch.x) - 1, CHECKED_ROWS).long().unique().to(DEVICE)
            expected = reference(batch.rows(rows), *weights)
            cell = Cell(ranks, shape, packs, batch, args.precision)
            results = {
                "one GPU": whole.measure(batch),
                "stages": ranks.time(cell.stages),
                "peer memory": ranks.time(cell.peer_memory),
            }
            errors = [
                (out[rows] - expected).norm() / expected.norm() for _, out in results.values()
            ]
            correct = all(error < TOLERANCES[args.precision] for error in errors)
            times = {key: microseconds for key, (microseconds, _) in results.items()}
            yield {
                "shape": name,
                "ranks": ranks.count,
                "tokens": tokens,
                **times,
                "correct": correct,
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["qwen3-30b", "dsv3-ep8"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8], help="that divide E")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 512], help="of each rank")
    parser.add_argument("--precision", choices=["w4a16", "w4a8"], default="w4a16")
    parser.add_argument("--output", type=Path, default=Path("simulated_ranks.json"))
    args = parser.parse_args()

    groups, rows = [Ranks(count) for count in args.ranks], []
    print(f"Simulated on one {torch.cuda.get_device_name()}, in microseconds; ! is a wrong result")
    print(f"{'shape':<12} ranks tokens    one GPU     stages  peer memory")
    for name in args.shapes:
        for row in measure(name, groups, args):
            rows.append(row)
            mark = "" if row["correct"] else " !"
            print(
                f"{name:<12}{row['ranks']:>6}{row['tokens']:>7}{row['one GPU']:>11.1f}"
                f"{row['stages']:>11.1f}{row['peer memory']:>13.1f}{mark}",
                flush=True,
            )
            args.output.write_text(json.dumps(rows, indent=1))
    for above, below in (("peer memory", "one GPU"), ("stages", "peer memory")):
        ratio = statistics.geometric_mean(row[above] / row[below] for row in rows)
        print(f"{above} over {below}: {ratio:.3f}x")
    return not all(row["correct"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
