"""FastDeploy's attention operators, and Paddle's FlashAttention. See operators.py for the names."""

import ml_dtypes
import numpy as np

from stand_ins.arrays import flat, floats, tensor_of, to_fp8, view
from stand_ins.registry import operator


def attend(q, k, v, scale, window=0, sinks=-np.inf):
    """Causal attention of `[tokens, heads, width]` arrays. The queries are the last tokens.

    A `window` counts the query's own token. A head's sink is one more score, with no value.
    """
    k, v = (x.astype(np.float32).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    ages = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    scores[:, (ages < 0) | (ages >= (window or len(k)))] = -np.inf
    top = scores.max(-1, keepdims=True)
    p = np.exp(scores - top)
    p /= p.sum(-1, keepdims=True) + np.exp(sinks - top)
    return (p @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def rotate(x, cos, sin, in_halves):
    """Qwen's table repeats itself to fill a head. GLM's covers only the head's beginning."""
    pairs = min(cos.shape[-1], x.shape[-1] // 2)
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    a, b = (x[..., :pairs], x[..., pairs : 2 * pairs]) if in_halves else (x[..., ::2], x[..., 1::2])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin


def requests(cached, now, starts, blocks, cache):
    """For each running slot: its rows, its cached length, and the cache's index of each token."""
    (cached, now, starts), size = flat(cached, now, starts), cache.shape[2]
    for slot in np.flatnonzero(now):
        positions = np.arange(cached[slot] + now[slot])
        block = view(blocks)[slot, positions // size]
        assert (block >= 0).all()
        yield slice(starts[slot], starts[slot + 1]), cached[slot], block, positions % size


class FloatCache:
    def __init__(self, cache, _scales):
        self.entries = view(cache)

    def write(self, index, heads):
        self.entries[index] = heads

    def read(self, index):
        return self.entries[index]


class Fp8Cache:
    """Each head of each token has a scale."""

    def __init__(self, cache, scales):
        self.entries, self.scales = view(cache).view(ml_dtypes.float8_e4m3fn), view(scales)

    def write(self, index, heads):
        self.entries[index], self.scales[index] = to_fp8(heads)

    def read(self, index):
        return self.entries[index].astype(np.float32) * self.scales[index][..., None]


@operator
def set_data_ipc(*_):
    """Shares the cache with other processes, of which there are none."""


@operator
def get_block_shape_and_split_kv_block(prefill, cached, now, *rest):
    """Plans the GPU's tiles. Of that, Python reads only whether prompts and cached slots run."""
    (prefill, cached, now), longest = flat(prefill, cached, now), view(rest[5])
    longest[1:3] = [lengths[: len(now)][now > 0].max(initial=0) for lengths in (prefill, cached)]


@operator
def append_attention(qkv, keys, values, _prefill, cached, now, _slots, starts, blocks, *rest):
    """RoPE, writing to the paged cache, and attention over it."""
    rope, in_halves, window = view(rest[10]), rest[30], rest[43]
    sinks = -np.inf if rest[26] is None else floats(rest[26])[:, None, None]
    unsupported = rest[11], rest[13], *rest[24:26]  # mask, scale, q and k norms
    assert all(value is None for value in unsupported)
    kind = {"none": FloatCache, "block_wise_fp8": Fp8Cache}[rest[29]]
    caches = kind(keys, rest[14]), kind(values, rest[15])
    _, kv_heads, _, width = keys.shape
    x = floats(qkv).reshape(qkv.shape[0], qkv.shape[1] // width, width)
    heads = x.shape[1] - 2 * kv_heads
    out = np.zeros((len(x), heads, width), np.float32)
    for rows, first, block, offset in requests(cached, now, starts, blocks, keys):
        rotate(x[rows, : heads + kv_heads], *rope[:, 0, first : len(block)], in_halves)
        q, *new = np.split(x[rows], [heads, heads + kv_heads], 1)
        for cache, part in zip(caches, new, strict=True):
            cache.write(np.s_[block[first:], :, offset[first:]], part)
        seen = (cache.read(np.s_[block, :, offset]) for cache in caches)
        out[rows] = attend(q, *seen, width**-0.5, window, sinks)
    return tensor_of(out.reshape(len(x), heads * width), qkv.dtype)


# DeepSeek's latent attention


@operator
def get_position_ids_and_mask_encoder_batch(_prefill, cached, now, positions, *_):
    found = [
        first + i for first, count in zip(*flat(cached, now), strict=False) for i in range(count)
    ]
    view(positions)[: len(found)] = found


@operator
def fused_rotary_position_encoding(q, k, positions, table, _width, in_halves):
    cos, sin = np.split(floats(table)[view(positions), None], 2, -1)
    for tensor in (q, k):
        rotate(x := floats(tensor), cos, sin, in_halves)
        view(tensor)[...] = x


@operator
def prefill_mla_write_cache(latent, k, cache, now, cached, _slots, starts, blocks, *_):
    entries = np.concatenate([view(latent)[:, None], view(k)], -1)
    for rows, first, block, offset in requests(cached, now, starts, blocks, cache):
        view(cache)[block[first:], :, offset[first:]] = entries[rows]


def flash_attn_unpadded(q, k, v, q_starts, k_starts, *_, scale, **__):
    out, (q_starts, k_starts) = np.zeros(q.shape, np.float32), flat(q_starts, k_starts)
    for slot in np.flatnonzero(np.diff(q_starts)):
        rows, seen = slice(*q_starts[slot : slot + 2]), slice(*k_starts[slot : slot + 2])
        out[rows] = attend(floats(q)[rows], view(k)[seen], view(v)[seen], scale)
    return tensor_of(out, q.dtype), None


@operator
def multi_head_latent_attention(q, cache, _, cached, now, starts, _slots, blocks, *rest):
    rank, scale = rest[-9], rest[-7]
    x = floats(q).reshape(q.shape[0], -1, cache.shape[-1])
    out = np.zeros((*x.shape[:2], rank), np.float32)
    for rows, _, block, offset in requests(cached, now, starts, blocks, cache):
        entries = view(cache)[block, :, offset]
        out[rows] = attend(x[rows], entries, entries[..., :rank], scale)
    return tensor_of(out.reshape(len(x), -1), q.dtype)


@operator
def merge_prefill_decode_output(out, decoded, prefill, _cached, now, starts, *_):
    prefill, now, starts = flat(prefill, now, starts)
    rows = starts[np.flatnonzero((now > 0) & (prefill[: len(now)] == 0))]
    view(out)[rows] = view(decoded)[rows]
