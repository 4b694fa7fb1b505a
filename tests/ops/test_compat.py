"""The drop-ins for FlashInfer, and the packs that they keep."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import reference
from reference import Weight, random_weight
from tensors import (
    HALF_TYPES,
    W4A4_TOLERANCE,
    assert_close,
    captured,
    dirty_memory,
    floats,
    overwrite,
    rounded,
    tensor,
)

from paddle_moe_ops import _native, compat

FORMAT = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "sf_vec_size": 16}
EXPERTS, N, K = 3, 144, 208


def last(t):
    return t.transpose([1, 2, 0])


def stored(weight):
    """As FastDeploy holds a weight."""
    return [tensor(weight.codes), tensor(reference.swizzle(weight.scales))]


def unscaled(weight):
    return weight._replace(global_scale=np.ones(len(weight.codes), "f"))


def finish():
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()


@pytest.fixture(autouse=True)
def no_packs_yet(monkeypatch):
    monkeypatch.setattr(compat.packs, "_packs", {})


@pytest.fixture
def packings(monkeypatch):
    """The names of the weights that were packed whole."""
    names, call = [], _native.call

    def spy(op, *arguments, **options):
        if op == "pack_swizzled":
            names.append(arguments[-1])
        return call(op, *arguments, **options)

    monkeypatch.setattr(_native, "call", spy)
    return names


class Gemm:
    def __init__(self, counts=(5, 2, 3), capacity=6, dtype="bfloat16"):
        self.rng, self.counts, self.dtype = np.random.default_rng(0), np.array(counts, "i"), dtype
        self.x = unscaled(random_weight(self.rng, EXPERTS, capacity, K))
        self.used = reference.mask(counts, capacity)
        self.x.scales[~self.used] = 0x7F
        self.alpha = self.rng.uniform(1e-7, 3e-7, EXPERTS).astype("f")
        self.out = tensor(np.full((EXPERTS, capacity, N), 42), dtype)
        self.arguments = {
            "lhs": tuple(map(last, stored(self.x))),
            "out": last(self.out),
            "masked_m": tensor(self.counts),
            "alpha": tensor(self.alpha.reshape(1, 1, -1)),
            "alpha_dtype": "float32",
            "c_dtype": dtype,
            **FORMAT,
        }

    def new_weight(self):
        return unscaled(random_weight(self.rng, EXPERTS, N, K))

    def run(self, tensors, **changes):
        """Through new views, as FastDeploy calls it."""
        rhs = tuple(map(last, tensors))
        compat.grouped_gemm_nt_masked(**{**self.arguments, "rhs": rhs, **changes})

    def assert_used(self, weight):
        def product(rows, group):
            return self.alpha[group] * (rows @ weight.decode(group).T)

        expected = reference.masked(product, self.x.decode(), self.counts)
        assert_close(self.out, expected, self.dtype, self.used)

    def check(self, tensors, weight):
        self.run(tensors)
        self.assert_used(weight)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("counts", "capacity"), [((1, 0, 5), 8), ((300, 33, 130), 301)])
def test_gemm_writes_only_the_rows_under_the_mask(device, dtype, counts, capacity):
    gemm = Gemm(counts, capacity, dtype)
    weight = gemm.new_weight()
    gemm.check(stored(weight), weight)
    assert (floats(gemm.out)[~gemm.used] == 42).all()


def test_gemm_without_alpha_and_with_tuning_options(device):
    gemm = Gemm()
    weight, gemm.alpha[:] = gemm.new_weight(), 1
    gemm.run(stored(weight), alpha=None, alpha_dtype=None, sm_count=8, mma_tiler_mn=(128, 128))
    gemm.assert_used(weight)


@pytest.mark.parametrize("fused", [False, True])
def test_quantizers_give_flashinfers_views(device, fused):
    rng, counts = np.random.default_rng(0), np.array([130, 0, 5], "i")
    a = rounded(rng.normal(size=(EXPERTS, 140, (1 + fused) * K)), "bfloat16")
    x = rounded(reference.activate("silu", *np.split(a, 2, -1)), "bfloat16") if fused else a
    inverse = np.array([300, 1, 77.7], "f")
    quantize = compat.scaled_fp4_grouped_quantize
    if fused:
        quantize = compat.silu_and_mul_scaled_nvfp4_experts_quantize
    dirty_memory()
    codes, scales = quantize(tensor(a, "bfloat16"), tensor(counts), tensor(inverse))
    assert (codes.shape, codes.strides) == ([140, 104, 3], [104, 1, 140 * 104])
    assert (scales.shape, scales.strides) == ([32, 4, 2, 4, 4, 3], [16, 4, 2048, 1, 512, 4096])
    assert scales.dtype == getattr(paddle, "float8_e4m3fn", paddle.uint8)

    rows = scales.numpy().view(np.uint8).transpose(5, 2, 1, 0, 4, 3).reshape(EXPERTS, 256, 16)
    for group in (0, 2):
        count = counts[group]
        actual = np.hstack([codes.numpy()[:count, :, group], rows[group, :count]])
        expected = np.hstack(reference.quantize_activations(x[group, :count], inverse[group]))
        # An exponential's last bit can tip a code.
        assert (actual[:, :-3] != expected).mean() <= (1e-3 if fused else 0)
        assert not actual[:, -3:].any()


class Moe:
    def __init__(self, capacity):
        rng = np.random.default_rng(0)
        self.w1, self.w2 = random_weight(rng, EXPERTS, 2 * N, K), random_weight(rng, EXPERTS, K, N)
        self.scales = first, second = rng.uniform(2e-3, 8e-3, (2, EXPERTS)).astype("f")
        self.x = rounded(rng.normal(size=(EXPERTS, capacity, K)), "bfloat16")
        self.arguments = {
            "hidden_states": (tensor(self.x, "bfloat16"), None),
            "input_global_scale": tensor(1 / first),
            "w1_alpha": tensor(first * self.w1.global_scale),
            "a2_global_scale": tensor(1 / second),
            "w2_alpha": tensor(second * self.w2.global_scale),
            "masked_m": tensor(np.full(EXPERTS, capacity, "i")),
        }
        for name, weight in (("w1", self.w1), ("w2", self.w2)):
            self.arguments[name], self.arguments[f"{name}_blockscale"] = stored(weight)

    def run(self, **changes):
        return compat.flashinfer_cutedsl_moe_masked(**{**self.arguments, **changes})

    def assert_right(self, out, counts):
        expert = partial(reference.expert_in_steps, self.w1, self.w2, self.scales)
        used = reference.mask(counts, self.x.shape[1])
        assert_close(
            out, reference.masked(expert, self.x, counts), "bfloat16", used, W4A4_TOLERANCE
        )


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("counts", "capacity"), [((1, 0, 5), 8), ((300, 33, 130), 300)])
def test_moe(device, quantized, counts, capacity):
    moe, events = Moe(capacity), []
    changes = {"masked_m": tensor(np.array(counts, "i")[:, None]), "down_sm_count": 100}
    if quantized:
        a, scale = moe.arguments["hidden_states"][0], moe.arguments["input_global_scale"]
        changes["hidden_states"] = compat.scaled_fp4_grouped_quantize(a, changes["masked_m"], scale)
        changes["input_global_scale"] = None
    dirty_memory()
    out = moe.run(down_start_event=SimpleNamespace(record=lambda: events.append(1)), **changes)
    moe.assert_right(out, counts)
    assert out.is_contiguous()
    assert events == [1]


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="this Paddle has no float8")
def test_moe_with_float8_parameters(cpu, packings):
    moe = Moe(4)
    for name in ("w1_blockscale", "w2_blockscale"):
        values = moe.arguments[name].view("float8_e4m3fn")
        moe.arguments[name] = paddle.base.framework.EagerParamBase.from_tensor(values)
    for _ in range(2):
        moe.assert_right(moe.run(), [4] * EXPERTS)
    assert packings == ["w1", "w2"]


def test_moe_with_no_room_for_rows(device):
    assert Moe(0).run().shape == [EXPERTS, 0, K]


def test_weights_are_packed_once_whatever_the_view(device, packings):
    moe = Moe(4)
    outs = [floats(moe.run()) for _ in range(3)]
    x = tuple(map(last, stored(random_weight(np.random.default_rng(0), EXPERTS, 4, K))))
    rhs = last(moe.arguments["w1"]), last(moe.arguments["w1_blockscale"])
    out = last(tensor(np.zeros((EXPERTS, 4, 2 * N)), "bfloat16"))
    compat.grouped_gemm_nt_masked(
        x, rhs, out, moe.arguments["masked_m"], c_dtype="bfloat16", **FORMAT
    )
    assert packings == ["w1", "w2"]
    np.testing.assert_array_equal(outs[0], outs[2])
    # Rows are padded to 128 and columns to 64, at 9 bytes for 16 weights.
    assert compat.packed_bytes() == EXPERTS * (384 * 256 + 256 * 192) * 9 // 16


def test_threads_share_one_pack(cpu, packings):
    moe = Moe(4)
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: moe.run(), range(8)):
            moe.assert_right(out, [4] * EXPERTS)
    assert packings == ["w1", "w2"]


def unsampled_change(weight):
    """One block of one row, which the device's samples miss and the result shows."""
    changed = Weight(*(array.copy() for array in weight))
    changed.codes[0, 0, -8:], changed.scales[0, 0, -1] = 0x77, 0x7E
    return changed


def faint_weight(gemm):
    weight = gemm.new_weight()
    weight.scales[:] -= 0x30
    return weight


def test_new_tensors_where_the_allocator_puts_them(device, packings):
    gemm = Gemm()
    first = faint_weight(gemm)
    for weight in [first, unsampled_change(first)] * 4:
        gemm.check(stored(weight), weight)
    assert len(packings) == 8
    assert compat.packed_bytes() == EXPERTS * 256 * 256 * 9 // 16


def test_a_new_tensor_at_an_old_address(cpu):
    gemm = Gemm()
    first = faint_weight(gemm)
    arrays = [t.numpy().copy() for t in stored(first)]
    for weight in (first, unsampled_change(first)):
        arrays[0][:], arrays[1][:] = weight.codes, reference.swizzle(weight.scales)
        tensors = [paddle.Tensor(value=a, place=paddle.CPUPlace(), zero_copy=True) for a in arrays]
        assert [t.data_ptr() for t in tensors] == [a.ctypes.data for a in arrays]
        gemm.check(tensors, weight)
        tensors.clear()


@pytest.mark.parametrize("part", [0, 1], ids=["codes", "scales"])
@pytest.mark.parametrize("how", ["set_value", "copy_", "one expert", "another tensor's memory"])
def test_changes_that_paddle_does_not_count(device, part, how):
    gemm = Gemm()
    weight, other = gemm.new_weight(), gemm.new_weight()
    tensors, new = stored(weight), stored(other)[part]
    gemm.check(tensors, weight)
    experts = slice(1, 2) if how == "one expert" else slice(None)
    weight[part][experts] = other[part][experts]
    if how == "set_value":
        tensors[part].set_value(new.numpy())
    elif how == "another tensor's memory":
        new._share_underline_tensor_to(tensors[part])
    else:
        overwrite(tensors[part], stored(weight)[part])
    finish()
    gemm.check(tensors, weight)


@pytest.mark.parametrize("where", [np.s_[2, 143], np.s_[0, 77], np.s_[1, :128, 96:]])
def test_one_row_or_a_band_of_columns_changes(device, where):
    gemm = Gemm()
    weight = gemm.new_weight()
    tensors = stored(weight)
    gemm.check(tensors, weight)
    weight.codes[where] ^= 0x88
    overwrite(tensors[0], tensor(weight.codes))
    gemm.check(tensors, weight)


def test_an_idle_experts_change_is_met_when_it_gets_rows(device):
    gemm, idle = Gemm(), Gemm((5, 0, 0))
    tensors, weight = stored(gemm.new_weight()), gemm.new_weight()
    gemm.run(tensors)
    for target, source in zip(tensors, stored(weight), strict=True):
        overwrite(target, source)
    idle.check(tensors, weight)
    gemm.check(tensors, weight)


def test_one_element_set_through_a_view(cpu, packings):
    gemm = Gemm()
    weight = faint_weight(gemm)
    tensors = stored(weight)
    gemm.check(tensors, weight)
    weight.scales[0, 0, 3] = tensors[1][0][0, 3] = 0x7E  # which the swizzle leaves where it is
    for _ in range(2):
        gemm.check(tensors, weight)
    assert len(packings) == 2


@pytest.mark.parametrize("tell", [compat.mark_changed, paddle.Tensor._bump_inplace_version])
def test_a_small_change_that_is_counted_or_marked(device, packings, tell):
    gemm = Gemm()
    weight = faint_weight(gemm)
    tensors, changed = stored(weight), unsampled_change(weight)
    gemm.check(tensors, weight)
    for target, source in zip(tensors, stored(changed), strict=True):
        overwrite(target, source)
    tell(tensors[0])
    for _ in range(2):
        gemm.check(tensors, changed)
    assert len(packings) == 2


@pytest.fixture
def everything_compared():
    compat.compare_everything()
    yield
    compat.compare_everything(False)


@pytest.mark.usefixtures("everything_compared")
@pytest.mark.parametrize("how", ["set_value", "copy_"])
def test_comparing_everything_meets_a_change_to_any_block(device, packings, how):
    gemm = Gemm()
    weight = faint_weight(gemm)
    tensors = stored(weight)
    gemm.check(tensors, weight)
    for expert, row, block in [(0, 0, 12), (1, 143, 0), (2, 127, 3), (2, 128, 12), (1, 64, 1)]:
        weight.codes[expert, row, 8 * block : 8 * block + 8] = 0x77
        weight.scales[expert, row, block] = 0x7E
        for target, source in zip(tensors, stored(weight), strict=True):
            target.set_value(source.numpy()) if how == "set_value" else overwrite(target, source)
        finish()
        gemm.check(tensors, weight)
    assert len(packings) == 1


@pytest.mark.usefixtures("everything_compared")
def test_a_replay_compares_everything(gpu):
    gemm = Gemm()
    weight = faint_weight(gemm)
    tensors, changed = stored(weight), unsampled_change(weight)
    gemm.run(tensors)
    rhs = tuple(map(last, tensors))
    with captured(lambda: compat.grouped_gemm_nt_masked(rhs=rhs, **gemm.arguments)) as replay:
        for target, source in zip(tensors, stored(changed), strict=True):
            overwrite(target, source)
        replay()
        gemm.assert_used(changed)


def test_a_freed_weight_frees_its_pack_at_once(device):
    moe = Moe(4)
    moe.run()
    both = compat.packed_bytes()
    del moe.arguments["w1"]
    assert 0 < compat.packed_bytes() < both
    del moe.arguments["w2_blockscale"]
    assert compat.packed_bytes() == 0


def test_a_pack_lasts_as_long_as_any_tensor_over_its_source(device, packings):
    moe = Moe(4)
    moe.run(w1=moe.arguments["w1"].detach())
    moe.arguments["w2"] = last(moe.arguments["w2"]).transpose([2, 0, 1])
    gc.collect()
    moe.assert_right(moe.run(), [4] * EXPERTS)
    assert packings == ["w1", "w2"]


@pytest.mark.parametrize("free", [list.clear, lambda tensors: tensors[0]._clear_data()])
def test_a_weight_seen_through_views_frees_its_pack_at_a_collection(device, free):
    gemm = Gemm()
    tensors = stored(gemm.new_weight())
    gemm.run(tensors)
    gc.collect()
    assert compat.packed_bytes() > 0
    free(tensors)
    gc.collect()
    assert compat.packed_bytes() == 0


def test_replay_with_new_counts_and_new_weights(gpu, packings):
    moe = Moe(140)
    moe.run()
    with captured(moe.run) as replay:
        for counts in ([140, 0, 5], [0, 1, 0], [33, 9999, -1]):
            overwrite(moe.arguments["masked_m"], tensor(np.array(counts, "i")))
            moe.assert_right(replay(), counts)
            moe.w2.codes[:] = np.roll(moe.w2.codes, 1, 0)
            overwrite(moe.arguments["w2"], tensor(moe.w2.codes))
        assert packings == ["w1", "w2"]
        # Repacking must leave the pack where the graph reads it.
        compat.mark_changed(moe.arguments["w2"])
        moe.run()
        dirty_memory()
        moe.assert_right(replay(), counts)


def test_the_first_call_cannot_be_captured(gpu):
    moe = Moe(4)

    def work():
        with pytest.raises(RuntimeError, match="cannot be packed while a graph is captured"):
            moe.run()

    with captured(work):
        assert compat.packed_bytes() == 0
    moe.assert_right(moe.run(), [4] * EXPERTS)


def ones(*shape, dtype="B"):
    return tensor(np.ones(shape, dtype))


def gemm_with(**changes):
    gemm = Gemm()
    gemm.run(stored(gemm.new_weight()), **changes)


def moe_with(**changes):
    Moe(4).run(**changes)


def gemm_of_no_experts():
    lhs, rhs = ((last(ones(0, n, 32)), ones(0, 128, 4)) for n in (1, 16))
    out, counts = last(ones(0, 1, 16, dtype="e")), ones(0, dtype="i")
    compat.grouped_gemm_nt_masked(lhs, rhs, out, counts, c_dtype="float16", **FORMAT)


REFUSED = {
    r"out must have shape \[6, 144, 3\] with strides \[144, 1, 864\], but": lambda: gemm_with(
        out=tensor(np.ones((6, N, EXPERTS)), "bfloat16")
    ),
    r"out must have shape \[6, 144, 3\], but": lambda: gemm_with(
        out=last(tensor(np.ones((3, 5, N)), "bfloat16"))
    ),
    r"c_dtype must be 'bfloat16', but is 'float16'": lambda: gemm_with(c_dtype="float16"),
    r"sf_vec_size must be 16, but is 32": lambda: gemm_with(sf_vec_size=32),
    r"dst_signals must be None": lambda: gemm_with(dst_signals=ones(3)),
    r"does not support the option topk_weights": lambda: gemm_with(topk_weights=ones(3)),
    r"lhs must be a pair": lambda: gemm_with(lhs=ones(3)),
    r"masked_m must have shape \[3\], but has \[4\]": lambda: gemm_with(
        masked_m=ones(4, dtype="i")
    ),
    r"w1_blockscale must have shape \[3, 384, 16\] .* but has shape \[3, 288, 13\]": lambda: (
        moe_with(w1_blockscale=ones(3, 2 * N, 13))
    ),
    r"w1 has a NaN or negative block scale": lambda: moe_with(
        w1_blockscale=tensor(np.full((3, 384, 16), 0x7F, "B"))
    ),
    r"w1 must hold 3 experts with K = 208": lambda: moe_with(w1=ones(3, 2 * N, 112)),
    r"w2 must have shape \[3, 208, 72\], but": lambda: moe_with(w2=ones(3, K, 80)),
    r"rhs\[0\] must hold an expert|lhs\[0\] is empty, and Paddle 2.6": gemm_of_no_experts,
    r"w2_alpha must be float32, but is float16": lambda: moe_with(w2_alpha=ones(3, dtype="e")),
    r"input_global_scale must be a paddle.Tensor": lambda: moe_with(input_global_scale=None),
    r"hidden_states\[0\] must be bfloat16 or float16": lambda: moe_with(
        hidden_states=(ones(3, 4, K), None)
    ),
    r"a must have shape \[l, m, a multiple of 32\]": lambda: (
        compat.silu_and_mul_scaled_nvfp4_experts_quantize(ones(1, 1, 48, dtype="e"), None, None)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_wrong_arguments(device, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
