import numpy as np
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensors import nvfp4, overwrite, pack, tensor

from paddle_moe_ops import functional as F

widths = st.integers(1, 20).map(lambda blocks: 16 * blocks)


def assert_same(q, weight):
    for actual, expected in zip((q.codes, q.scales, q.global_scale), weight, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@settings(suppress_health_check=list(HealthCheck))
@given(st.sampled_from([(), (1,), (3,)]), widths, widths, st.booleans())
def test_round_trip(device, stack, n, k, per_row):
    rng = np.random.default_rng([n, k])
    weight = reference.random_weight(rng, *stack, n, k, per_row=per_row)
    weight.scales[:] = rng.integers(1, 0x7F, weight.scales.shape)  # subnormal ones too
    packed = F.pack_weight(nvfp4(weight))
    assert packed.shape == [*stack, n, k]
    assert_same(packed.unpack(), weight)


@pytest.mark.parametrize("gated", [True, False])
def test_experts_round_trip(device, gated):
    experts = reference.random_experts(np.random.default_rng(0), 3, 208, 96, gated)
    packed = pack(experts, num_shared=1)
    assert (packed.num_experts, packed.hidden_size, packed.intermediate_size) == (2, 208, 96)
    gate, *others = packed.unpack()
    assert (gate is not None) == gated
    for q, weight in zip((gate, *others), experts, strict=True):
        if q is not None:
            assert_same(q, weight)


def test_zero_scales_keep_their_values(device):
    weight = reference.random_weight(np.random.default_rng(0), 32, 64)
    weight.scales[::2], weight.scales[1, 1] = 0, 0x80
    back = F.nvfp4_dequantize(F.pack_weight(nvfp4(weight)).unpack())
    np.testing.assert_array_equal(back.numpy(), weight.decode())


@pytest.mark.parametrize("byte", [0x7F, 0xFF, 0x81, 0xB8])
@pytest.mark.parametrize("part", ["gate", "up", "down"])
def test_nan_and_negative_scales_are_refused(device, part, byte):
    experts = reference.random_experts(np.random.default_rng(0), 3, 144, 80)
    scales = experts[["gate", "up", "down"].index(part)].scales
    scales[1, 70, 4] = scales[2, 0, 0] = byte
    with pytest.raises(ValueError, match=rf"^{part} has a NaN or negative .* \[1, 70, 4\]"):
        pack(experts)


def test_a_pack_outlives_changes_to_its_source(device):
    weight = reference.random_weight(np.random.default_rng(0), 2, 16, 16)
    q = nvfp4(weight)
    packed = F.pack_weight(q)
    for target, array in zip((q.codes, q.scales, q.global_scale), weight, strict=True):
        overwrite(target, tensor(np.zeros_like(array)))
    assert_same(packed.unpack(), weight)


@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(2048, 768), (7168, 256), (7168, 2048), (2560, 1536)]
)
def test_packed_size_is_the_checkpoints(device, hidden, intermediate):
    experts = reference.random_experts(np.random.default_rng(0), 1, hidden, intermediate)
    stored = sum(array.nbytes for weight in experts for array in weight)
    assert stored <= pack(experts).nbytes <= 1.02 * stored
