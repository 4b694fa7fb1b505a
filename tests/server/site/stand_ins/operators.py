"""FastDeploy's compiled operators. Most change their arguments in place.

The runner has a slot for each request. `now` is the number of tokens that a slot runs in this step,
`prefill` is the same while they are the prompt's, and `cached` counts those in the KV cache.
"""

import functools
import pickle
import socket
import sys
from pathlib import Path

import numpy as np
import paddle

from stand_ins import deep_gemm
from stand_ins.arrays import flat, floats, rms_norm, tensor_of, view
from stand_ins.registry import OPERATORS, operator

NO_TOKEN, PREEMPTED, NO_BLOCK, BANNED = -1, -9, -1, -1e10
QUEUE = "\0tokens"  # an abstract socket, private to the network namespace


def install(module):
    """Any other operator can be imported, but raises if it is called."""

    def missing(name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_, **__):
            raise NotImplementedError(f"there is no stand-in for the operator {name}")

        return refuse

    vars(module).update(OPERATORS, __getattr__=missing)
    module.deep_gemm = sys.modules[f"{module.__name__}.deep_gemm"] = deep_gemm


def install_qk_norm(module):
    def qk_rmsnorm_fused(qkv, q_weight, k_weight, epsilon, q_size, kv_size, head_dim):
        heads = view(qkv).reshape(qkv.shape[0], qkv.shape[1] // head_dim, head_dim)
        q, k, _ = np.split(heads, [q_size // head_dim, (q_size + kv_size) // head_dim], 1)
        for part, weight in ((q, q_weight), (k, k_weight)):
            part[...] = rms_norm(part.astype(np.float32), weight, epsilon)
        return qkv

    module.qk_rmsnorm_fused = qk_rmsnorm_fused


def install_ranks(module):
    module.batched_count_greater_than = lambda x, y: (x >= y).sum(-1)


def install_tokenizer(module):
    """ERNIE needs a SentencePiece file, which the test models lack. They have a tokenizer.json."""
    original = module.TextProcessor.__init__
    module.TextProcessor.__init__ = lambda *args, **kwargs: original(
        *args, **kwargs | {"tokenizer_type": "auto"}
    )


# Before the model


@operator
def custom_numpy_to_tensor(array, tensor):
    view(tensor).flat[: array.size] = array.ravel()
    return tensor


@operator
def recover_decode_task(stopped, now, prefill, cached, parked_at, blocks, parked, *rest):
    """Resumes the slots that waited for a cache block, if they have got it."""
    stopped, now, prefill, cached = flat(stopped, now, prefill, cached)
    (parked_at, parked), block_size = flat(parked_at, parked), rest[-2]
    for slot in np.flatnonzero(parked[: len(now)]):
        if view(blocks)[slot, parked_at[slot] // block_size] != NO_BLOCK:
            parked[slot] = stopped[slot] = False
            now[slot], prefill[slot], cached[slot] = 1, 0, parked_at[slot]


@operator
def get_padding_offset(input_ids, now, *rest):
    """Lines up the slots' tokens. `capacity` is a forecast, which may leave rows of padding."""
    (now,), capacity = flat(now), rest[-1]
    starts = np.concatenate([[0], np.cumsum(now)]).astype(np.int32)
    ids, slots = np.full(capacity, 2, np.int64), np.full(capacity, -1, np.int32)
    for slot in np.flatnonzero(now) if capacity else ():
        rows = slice(starts[slot], starts[slot + 1])
        ids[rows], slots[rows] = view(input_ids)[slot, : now[slot]], slot
    key_starts = starts.copy()
    if rest[1] is not None:  # a prompt's keys include those that are cached
        prefill, cached = (x[: len(now)] for x in flat(*rest[:2]))
        key_starts[1:] += np.cumsum(cached * (prefill > 0))
    return [paddle.to_tensor(array) for array in (ids, slots, starts, key_starts)]


# Sampling


@operator
def rebuild_padding(hidden, starts, now, *_):
    """The last row of each slot."""
    starts, now = flat(starts, now)
    out = np.zeros((len(now), hidden.shape[1]), np.float32)
    out[now > 0] = floats(hidden)[starts[1 : len(now) + 1][now > 0] - 1]
    return tensor_of(out, hidden.dtype)


@operator
def set_value_by_flags_and_idx(history, input_ids, now, prefill, _cached, prompt, step, stopped):
    """Notes the last token in the history, for penalties and stop sequences."""
    now, prefill, prompt, step, stopped = flat(now, prefill, prompt, step, stopped)
    for slot in np.flatnonzero(now):
        if step[slot] > 0 and not stopped[slot]:
            token = view(input_ids)[slot, max(prefill[slot] - 1, 0)]
            view(history)[slot, prompt[slot] + step[slot]] = token


@operator
def get_token_penalty_multi_scores(history, logits, *rest):
    repetition, frequency, presence, temperature = flat(*rest[:4])
    banned, (banned_count, prompt, step, minimum, ends) = view(rest[4]), flat(*rest[5:])
    for slot, row in enumerate(view(logits)):
        tokens = view(history)[slot]
        seen, answer = np.unique(tokens[tokens >= 0]), tokens[prompt[slot] :]
        counts = np.bincount(answer[answer >= 0], minlength=len(row))
        row[seen] *= np.where(row[seen] < 0, repetition[slot], 1 / repetition[slot])
        row -= counts * frequency[slot] + (counts > 0) * presence[slot]
        row /= temperature[slot]
        words = banned[slot, : banned_count[slot]]
        row[words[words >= 0]] = BANNED
        if step[slot] < minimum[slot]:
            row[ends] = BANNED
    return logits


@operator
def top_k_renorm_probs(probabilities, top_k):
    p = floats(probabilities)
    for row, k in zip(p, view(top_k).flat, strict=False):
        if 0 < k < len(row):
            row[row < np.sort(row)[-k]] = 0
    return paddle.to_tensor(p / p.sum(-1, keepdims=True))


# After sampling


@operator
def limit_thinking_content_length(_sampled, max_thinking, max_reply, *_):
    assert (view(max_thinking) < 0).all() and (view(max_reply) < 0).all()


@operator
def set_stop_value_multi_ends(sampled, stopped, now, ends, upcoming, history, prompt, step, *rest):
    """Ends the slots that are too long, or have produced an end token or a stop sequence."""
    sampled, stopped, now, ends, upcoming = flat(sampled, stopped, now, ends, upcoming)
    prompt, step, minimum = flat(prompt, step, rest[2])
    for slot in range(len(sampled)):
        answer = list(view(history)[slot, prompt[slot] : prompt[slot] + step[slot]])
        sequences = zip(view(rest[0])[slot], view(rest[1])[slot], strict=False)
        is_end = sampled[slot] in ends or any(answer[-n:] == list(s[:n]) for s, n in sequences if n)
        if stopped[slot] and now[slot] == 0:
            sampled[slot] = NO_TOKEN
            continue
        if stopped[slot] or (is_end and step[slot] >= minimum[slot]):
            stopped[slot], sampled[slot] = True, ends[0]
        upcoming[slot] = sampled[slot]


@operator
def update_inputs_v1(stopped, busy, now, prefill, cached, parked_at, prompt, sampled, *rest):
    """Readies each slot to decode its new token, or idles it until the scheduler calls on it."""
    input_ids, blocks, upcoming, parked, block_size = rest
    stopped, busy, now, prefill, cached = flat(stopped, busy, now, prefill, cached)
    parked_at, prompt, sampled, upcoming, parked = flat(
        parked_at, prompt, sampled, upcoming, parked
    )
    for slot in range(len(now)):
        length = cached[slot] + now[slot]
        if length < prompt[slot]:  # only a chunk of the prompt has run
            stopped[slot] = True
            sampled[slot : slot + 1] = NO_TOKEN
        elif not stopped[slot]:
            view(input_ids)[slot, 0] = upcoming[slot]
            if view(blocks)[slot, length // block_size] == NO_BLOCK:
                stopped[slot], parked[slot], parked_at[slot] = True, True, length
        now[slot], prefill[slot], cached[slot] = (0, 0, 0) if stopped[slot] else (1, 0, length)
    busy[0] = not stopped[: len(now)].all()


# The queue from the worker to the engine


@functools.cache
def queue(receives):
    end = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    (end.bind if receives else end.connect)(QUEUE)
    return end


def send(tokens, busy, preempted, rank, *rest, tag=0):
    if rank == 0:
        tokens[flat(preempted)[0][: len(tokens)] == 1] = PREEMPTED
        header = [1 if view(busy).item() else -1, len(tokens) | tag]
        queue(False).send(pickle.dumps([np.concatenate([header, tokens.ravel()]), *rest]))


def receive(*tensors):
    for target, array in zip(flat(*tensors), pickle.loads(queue(True).recv(1 << 20)), strict=False):
        target[: array.size] = array.ravel()


@operator
def save_output(sampled, busy, preempted, rank, _each_rank):
    send(view(sampled).copy(), busy, preempted, rank)


@operator
def get_output(tokens, _rank, _wait):
    receive(tokens)


@functools.cache
def tags():
    """Whether the engine expects the number of places in the header, as that of 2.6 does."""
    reader = Path(sys.modules["fastdeploy"].__file__).parent / "output" / "token_processor.py"
    return ">> 16" in reader.read_text()


@operator
def save_output_topk(sampled, top_ids, top_scores, ranks, busy, preempted, rank):
    """Each slot has 21 places: its token, and then the most likely ones."""
    count, (given, width) = sampled.shape[0], top_ids.shape
    ids, scores = np.full((count, 21), NO_TOKEN), np.zeros((count, 21), np.float32)
    ids[:given, :width], scores[:given, :width] = view(top_ids), view(top_scores)
    ids[:, 0] = flat(sampled)[0]
    send(ids, busy, preempted, rank, scores, view(ranks).copy(), tag=21 << 16 if tags() else 0)


@operator
def get_output_topk(tokens, scores, ranks, *_):
    receive(tokens, scores, ranks)
