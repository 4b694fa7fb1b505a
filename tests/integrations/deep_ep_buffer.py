"""A stand-in for DeepEP's `Buffer`, with its shapes, and with NaN in its unused rows.

The ranks take turns in one process. Each round lets them see what the others gave in the last, so
after three rounds their results are those of ranks that ran together.
"""

from types import SimpleNamespace

import numpy as np
import paddle
from tensors import floats, tensor


class Event:
    """Holds back `result`, which is NaN until someone waits."""

    def __init__(self, array):
        self._array = array
        self.result = tensor(np.full(array.shape, np.nan), "bfloat16")

    def current_stream_wait(self):
        if self._array.size:
            self.result.copy_(tensor(self._array, "bfloat16"), True)


class Buffer:
    rank = local_experts = cleanings = 0
    padding = 0  # rows that a dispatch of the worst case's size would add
    sent = returned = None

    @classmethod
    def together(cls, calls, local_experts):
        """The results of `calls`, one for each rank."""
        cls.sent, cls.returned, cls.local_experts = {}, {}, local_experts
        for _ in range(3):
            results = []
            for cls.rank, call in enumerate(calls):
                results.append(call())
        return results

    def __init__(self, group, *_, **__):
        pass

    @staticmethod
    def get_dispatch_config(_):
        sizes = dict.fromkeys(["get_nvl_buffer_size_hint", "get_rdma_buffer_size_hint"], max)
        return SimpleNamespace(**sizes)

    get_combine_config = get_dispatch_config
    set_num_sms = staticmethod(int)
    capture = staticmethod(object)

    @staticmethod
    def get_low_latency_rdma_size_hint(tokens, hidden, *_):
        assert hidden % 128 == 0
        return tokens * hidden

    def clean_low_latency_buffer(self, *_):
        Buffer.cleanings += 1

    def get_dispatch_layout(self, topk_idx, num_experts, previous_event, **_):
        assert previous_event is not None
        return None, None, None, None, previous_event

    def _send(self, x, ids, weights=None):
        """Returns (rank, token, row, local ids, weights) of each token that is routed here."""
        assert (x.dtype, ids.dtype) == (paddle.bfloat16, paddle.int64)
        weights = np.ones(ids.shape, np.float32) if weights is None else weights.numpy()
        self.sent[self.rank] = floats(x), ids.numpy(), weights
        arrivals = []
        for rank, (rows, all_ids, all_weights) in sorted(self.sent.items()):
            local = all_ids - self.rank * self.local_experts
            local[(local < 0) | (local >= self.local_experts)] = -1
            for token in np.flatnonzero((local >= 0).any(-1)):
                arrivals.append((rank, token, rows[token], local[token], all_weights[token]))
        return arrivals

    def _collect(self, weight_of):
        out = np.zeros_like(self.sent[self.rank][0])
        for results in self.returned.values():
            for (rank, token, expert), row in results:
                if rank == self.rank:
                    out[token] += weight_of(token, expert) * row
        return out

    def dispatch(self, x, topk_idx, topk_weights, **_):
        arrivals = self._send(x, topk_idx, topk_weights)
        size, top_k = len(arrivals) + self.padding, topk_idx.shape[1]
        rows, weights = np.full((size, x.shape[1]), np.nan), np.full((size, top_k), np.nan, "f")
        ids = np.full((size, top_k), -1)
        for index, arrival in enumerate(arrivals):
            rows[index], ids[index], weights[index] = arrival[2:]
        event, handle = Event(rows), [(rank, token, None) for rank, token, *_ in arrivals]
        return event.result, tensor(ids), tensor(weights), [], handle, event

    def combine(self, x, handle, previous_event, **_):
        assert x.shape[0] == len(handle) + self.padding
        assert previous_event is not None
        self.returned[self.rank] = list(zip(handle, floats(x), strict=False))
        event = Event(self._collect(lambda *_: 1))
        return event.result, None, event

    def low_latency_dispatch(self, x, topk_idx, _, capacity, num_experts, use_fp8, **__):
        assert not use_fp8
        assert x.shape[1] % 128 == 0
        ranks = num_experts // self.local_experts
        rows = np.full((self.local_experts, ranks * capacity, x.shape[1]), np.nan, np.float32)
        counts, handle = np.zeros(self.local_experts, np.int32), {}
        for rank, token, row, ids, _ in self._send(x, topk_idx):
            for expert in ids[ids >= 0]:
                rows[expert, counts[expert]] = row
                handle[expert, counts[expert]] = rank, token, self.rank * len(counts) + expert
                counts[expert] += 1
        event = Event(rows)
        return event.result, tensor(counts), handle, None, event.current_stream_wait

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **_):
        assert (topk_idx.dtype, topk_weights.dtype) == (paddle.int64, paddle.float32)
        assert x.shape[2] == self.sent[self.rank][0].shape[1]
        rows, ids, weights = floats(x), topk_idx.numpy(), topk_weights.numpy()
        self.returned[self.rank] = [(origin, rows[place]) for place, origin in handle.items()]
        event = Event(self._collect(lambda token, e: weights[token] @ (ids[token] == e)))
        return event.result, None, event.current_stream_wait
