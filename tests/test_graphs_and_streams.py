"""What only a GPU has."""

import numpy as np
import paddle
import pytest
import reference
from reference import random_experts, random_routing
from tensors import assert_close, captured, floats, overwrite, pack, rounded, tensor

from paddle_moe_ops import functional as F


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


def test_chunks_when_scratch_memory_runs_short(gpu):
    """The products alone would take 1.2 GiB."""
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 32, 16384, 16)
    ids, weights = random_routing(rng, 1200, 32, 32)
    x = rounded(rng.standard_normal((1200, 16384), "f"), "bfloat16")
    out = F.fused_moe(tensor(x, "bfloat16"), pack(experts), tensor(ids), tensor(weights))
    rows = [0, 599, 600, 1199]
    expected = reference.moe(x[rows], experts, ids[rows], weights[rows])
    assert_close(tensor(floats(out)[rows], "bfloat16"), expected, "bfloat16")


def test_wrong_place_and_dtype(gpu):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 2, 32, 16))
    ids, weights = map(tensor, random_routing(rng, 3, 2, 1))
    with pytest.raises(TypeError, match="x on a GPU must be bfloat16 or float16, but is float32"):
        F.fused_moe(tensor(np.ones((3, 32), "f")), experts, ids, weights)
    with pytest.raises(ValueError, match=r"topk_ids must be on .* but is on Place\(cpu\)"):
        F.fused_moe(tensor(np.ones((3, 32)), "float16"), experts, ids.cpu(), weights)
