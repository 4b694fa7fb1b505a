"""NCCL's collectives and DeepEP's buffer, as exchanges of NumPy arrays over gloo."""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.layers.mpu import mp_ops

from stand_ins.arrays import floats, tensor_of, view

_all_reduce = dist.all_reduce
DONE = SimpleNamespace(current_stream_wait=lambda: None)


def gather(value, group):
    values = []
    dist.all_gather_object(values, value, group)
    return values


def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, **_):
    total = tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor
    _all_reduce(total, op, group)
    view(tensor)[...] = view(total)
    return tensor


def all_gather(out, tensor, group=None, **_):
    parts = gather(view(tensor).copy(), group)
    if isinstance(out, list):
        out[:] = [tensor_of(part, tensor.dtype) for part in parts]
    else:
        view(out)[...] = np.concatenate(parts)


def alltoall(out, tensor, group, **_):
    parts = [np.split(part, group.nranks)[group.rank] for part in gather(floats(tensor), group)]
    view(out)[...] = np.concatenate(parts).reshape(out.shape)


def concat_ranks(tensor, group):
    return tensor_of(np.concatenate(gather(floats(tensor), group), -1), tensor.dtype)


def look_up_share(table, ids, start_index, **_):
    """Zeros for the tokens of other ranks."""
    rows = view(ids) - start_index
    is_here = (rows >= 0) & (rows < table.shape[0])
    return tensor_of(view(table)[rows * is_here] * is_here[:, None], table.dtype)


class Buffer:
    """A handle says which of all the ranks' tokens came here. Unused rows are NaN."""

    def __init__(self, group, *_, **__):
        self.group = group

    @staticmethod
    def get_dispatch_config(_):
        sizes = {f"get_{kind}_buffer_size_hint": lambda *_: 0 for kind in ("nvl", "rdma")}
        return SimpleNamespace(**sizes)

    get_combine_config = get_dispatch_config
    get_low_latency_rdma_size_hint = set_num_sms = clean_low_latency_buffer = lambda *_: 0
    capture = staticmethod(lambda: DONE)

    def _gather(self, *arrays):
        """All the ranks' rows, and where this rank's are among them."""
        ranks = gather(arrays, self.group)
        start = sum(len(rank[0]) for rank in ranks[: self.group.rank])
        return slice(start, start + len(arrays[0])), *map(np.concatenate, zip(*ranks, strict=True))

    def get_dispatch_layout(self, _ids, experts, **_):
        self.share = experts // self.group.nranks
        return None, None, None, None, DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        assert topk_idx.dtype == paddle.int64 and topk_weights.dtype == paddle.float32
        own, rows, ids, weights = self._gather(
            floats(x), view(topk_idx).copy(), floats(topk_weights)
        )
        ids = ids - self.group.rank * self.share
        is_local = (ids >= 0) & (ids < self.share)
        came = is_local.any(1)
        received = rows[came], np.where(is_local, ids, -1)[came], (weights * is_local)[came]
        dtypes = x.dtype, "int64", "float32"
        return *map(tensor_of, received, dtypes), None, (own, came), DONE

    def combine(self, x, handle, **_):
        own, came = handle
        sums = np.zeros((len(came), x.shape[1]), np.float32)
        sums[came] = floats(x)
        return tensor_of(sum(gather(sums, self.group))[own], x.dtype), None, DONE

    def low_latency_dispatch(self, x, topk_idx, _scales, capacity, experts, use_fp8, **_):
        assert topk_idx.dtype == paddle.int64 and x.shape[0] <= capacity and not use_fp8
        own, rows, ids = self._gather(floats(x), view(topk_idx).copy())
        share = experts // self.group.nranks
        came = [np.nonzero(ids == self.group.rank * share + e) for e in range(share)]
        received = np.full((share, capacity * self.group.nranks, x.shape[1]), np.nan, np.float32)
        for expert, (tokens, _) in zip(received, came, strict=True):
            expert[: len(tokens)] = rows[tokens]
        counts = paddle.to_tensor([len(tokens) for tokens, _ in came], "int32")
        return tensor_of(received, x.dtype), counts, (own, came, ids.shape), None, lambda: None

    def low_latency_combine(self, x, _ids, topk_weights, handle, **_):
        own, came, shape = handle
        results = np.zeros((*shape, x.shape[2]), np.float32)
        for expert, places in zip(view(x), came, strict=True):
            results[places] = expert[: len(places[0])]
        weighted = sum(gather(results, self.group))[own] * floats(topk_weights)[..., None]
        return tensor_of(weighted.sum(1), x.dtype), None, lambda: None


def install():
    dist.all_reduce, dist.all_gather, dist.alltoall = all_reduce, all_gather, alltoall
    mp_ops._mp_allreduce, mp_ops._c_identity = all_reduce, lambda tensor, **_: tensor
    mp_ops._c_concat, mp_ops._c_lookup_table = concat_ranks, look_up_share
    dist.communication.deep_ep = sys.modules[__name__]
