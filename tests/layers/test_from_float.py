import numpy as np
import paddle
import pytest
import reference
from files import WEIGHTS, read_tensors
from reference_quantizer import quantize, round_trip
from tensors import DATA, TOLERANCE, assert_close, floats, relative_error, rounded, tensor

from paddle_moe_ops.nn import NVFP4MoE

HIDDEN, WIDTH, EXPERTS = 64, 48, 4
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def mlp(rng, *stack, width=WIDTH, dtype="float32"):
    """Gate, up and down. Their gains differ, so that a common global scale would show."""
    shapes = (HIDDEN, width), (HIDDEN, width), (width, HIDDEN)
    return [
        rounded(rng.normal(size=(*stack, *s)) * rng.uniform(0.05, 0.3, (*stack, 1, 1)), dtype)
        for s in shapes
    ]


def arguments(dtype="float32"):
    rng = np.random.default_rng(0)
    router = rounded(rng.normal(size=(HIDDEN, EXPERTS)) / 8, dtype)
    experts = mlp(rng, EXPERTS, dtype=dtype)
    return {"router": router, **dict(zip(PROJECTIONS, experts, strict=True))}


def linear(weight, kind=paddle.nn.Linear, bias=False):
    layer = kind(*weight.shape, bias_attr=bias)
    layer.weight.set_value(weight)
    return layer


def expected_output(x, weights, scoring="softmax", bias=0, **options):
    ids, scores = reference.route(x @ weights["router"], 2, scoring, bias, 1, 1)
    experts = [quantize(np.ascontiguousarray(weights[p].swapaxes(1, 2))) for p in PROJECTIONS]
    return reference.moe(x, experts, ids, scores / scores.sum(-1, keepdims=True), **options)


def tokens():
    return rounded(np.random.default_rng(1).normal(size=(9, HIDDEN)), "bfloat16")


def test_the_reference_quantizer_is_modelopt():
    case = np.load(DATA / "quantizer/normal_fp32.npz")
    np.testing.assert_array_equal(quantize(case["x"]).decode(), case["dequant"])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_stacked_tensors(device, dtype):
    weights, x = arguments(dtype), tokens()
    block = NVFP4MoE.from_float(**{k: tensor(w, dtype) for k, w in weights.items()}, top_k=2)
    assert_close(block(tensor(x, "bfloat16")), expected_output(x, weights), "bfloat16")
    state = block.state_dict()
    assert state["gate.weight"].dtype == getattr(paddle, dtype)
    np.testing.assert_array_equal(floats(state["gate.weight"]), weights["router"].T)
    for name in PROJECTIONS:
        stored = (state[f"experts.{name}.weight{s}"].numpy() for s in ("", "_scale", "_scale_2"))
        decoded = reference.Weight(*stored).decode()
        np.testing.assert_array_equal(decoded.swapaxes(1, 2), round_trip(weights[name]))


@pytest.mark.parametrize("container", [list, paddle.nn.LayerList])
def test_linear_layers_with_shared_experts_and_a_bias(cpu, container):
    weights, x = arguments(), tokens()
    shared = mlp(np.random.default_rng(2), width=2 * WIDTH)
    bias = np.array([0.5, -0.25, 0, 0.125], np.float32)
    block = NVFP4MoE.from_float(
        linear(weights["router"]),
        *(container([linear(w) for w in weights[name]]) for name in PROJECTIONS),
        top_k=2,
        shared_experts=[linear(w) for w in shared],
        correction_bias=tensor(bias, "bfloat16"),
        scoring="sigmoid",
        routed_scaling_factor=2.5,
    )
    gate, up, down = map(round_trip, shared)
    shared_out = (x @ gate * reference.sigmoid(x @ gate) * (x @ up)) @ down
    expected = 2.5 * expected_output(x, weights, "sigmoid", bias) + shared_out
    assert_close(block(tensor(x)), expected, "float32")
    assert block.config.num_shared_experts == 2


def test_a_gated_shared_expert_that_stays_in_floats(device):
    weights, x, rng = arguments(), tokens(), np.random.default_rng(2)
    (gate, up, down), logit = mlp(rng, width=64), rng.standard_normal((HIDDEN, 1), "f") / 8
    block = NVFP4MoE.from_float(
        **weights,
        top_k=2,
        shared_experts=(gate, up, down),
        shared_gate=logit,
        unquantized=["shared_experts"],
    )
    shared = reference.sigmoid(x @ logit) * (reference.activate("silu", x @ gate, x @ up) @ down)
    assert_close(block(tensor(x, "float16")), expected_output(x, weights) + shared, "float16")


def test_w4a4(cpu):
    weights, x, scales = arguments(), tokens(), (0.002, 0.01)
    block = NVFP4MoE.from_float(**weights, top_k=2, precision="w4a4", input_scales=scales)
    up, down = (np.full(EXPERTS, scale) for scale in scales)
    expected = expected_output(x, weights, up_input_scale=up, down_input_scale=down)
    assert_close(block(tensor(x)), expected, "float32")
    with pytest.raises(ValueError, match="input_scales must be given for precision 'w4a4'"):
        NVFP4MoE.from_float(**weights, top_k=2, precision="w4a4")


def test_a_bfloat16_checkpoint(device):
    folder = DATA / "checkpoints/qwen3_moe_bf16"
    stored = read_tensors(folder / WEIGHTS)

    def weight(module):
        return stored[f"model.layers.0.mlp.{module}.weight"]

    stacks = [np.stack([weight(f"experts.{e}.{p}") for e in range(6)]) for p in PROJECTIONS]
    block = NVFP4MoE.from_float(weight("gate").T, *(s.swapaxes(1, 2) for s in stacks), top_k=2)
    golden = np.load(folder / "expected.npz")
    out = block(tensor(golden["x"], "bfloat16"))
    experts = [quantize(stack.astype(np.float32)) for stack in stacks]
    routing = golden["layer0.topk_ids"], golden["layer0.topk_weights"]
    assert_close(out, reference.moe(golden["x"], experts, *routing), "bfloat16")
    # transformers ran the unquantized weights, and each of three matrices loses about 10%.
    assert relative_error(floats(out), golden["layer0.out"]) < 0.2


def test_an_expert_of_zeros_adds_nothing(cpu):
    weights, x = arguments(), tokens()
    ids, scores = reference.route(x @ weights["router"], 2, "softmax", 0, 1, 1)
    experts = [quantize(np.ascontiguousarray(weights[p].swapaxes(1, 2))) for p in PROJECTIONS]
    expected = reference.moe(x, experts, np.where(ids == 1, -1, ids), scores)
    weights["down_proj"][1] = 0
    block = NVFP4MoE.from_float(**weights, top_k=2, renormalize=False)
    assert_close(block(tensor(x)), expected, "float32")


class Adapted(paddle.nn.Linear):
    pass


def poisoned(array, value):
    array[2, 3] = value
    return array


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("router", lambda w: w.T, r"gate_proj must have shape \[64, 4, I\], but has \[4, 64, 48\]"),
        ("router", lambda w: linear(w, bias=None), "router has a bias"),
        ("router", lambda w: poisoned(w, np.nan), "router holds NaN or infinity"),
        ("gate_proj", lambda w: w[..., :40], "intermediate_size must be .* 16, but is 40"),
        ("gate_proj", lambda w: w[..., :0], "gate_proj is empty"),
        ("gate_proj", lambda w: [], "gate_proj must hold 4 experts, but holds 0"),
        ("up_proj", lambda w: list(w[:3]), "up_proj must hold 4 experts, but holds 3"),
        ("up_proj", lambda w: w.astype(np.int8), "up_proj must be bfloat16, .* but is int8"),
        ("up_proj", lambda w: [linear(m, Adapted) for m in w], r"up_proj\[0\] .* is Adapted"),
        ("up_proj", lambda w: poisoned(w, np.nan), r"up_proj\[2\] holds NaN or infinity"),
        ("up_proj", lambda w: tensor(poisoned(w, -np.inf), "bfloat16"), r"up_proj\[2\] holds NaN"),
        ("down_proj", lambda w: w.swapaxes(1, 2), r"down_proj must have shape \[4, 48, 64\]"),
        ("correction_bias", lambda _: np.zeros(3, np.float32), r"must have shape \[4\], but has"),
        ("shared_experts", lambda _: paddle.nn.Layer(), "must be a tuple of three"),
        (
            "shared_experts",
            lambda _: mlp(np.random.default_rng(0), width=40),
            "of 16 wide, but is 40",
        ),
    ],
)
def test_wrong_weights(cpu, name, change, message):
    weights = arguments()
    with pytest.raises((TypeError, ValueError), match=message):
        NVFP4MoE.from_float(**{**weights, name: change(weights.get(name))}, top_k=2)


def test_keywords_that_the_weights_settle(cpu):
    with pytest.raises(TypeError, match="takes no num_shared_experts: the weights settle it"):
        NVFP4MoE.from_float(**arguments(), top_k=2, num_shared_experts=1)
    with pytest.raises(TypeError, match=r"correction_bias .* must be a bool, but is Tensor"):
        NVFP4MoE(32, 16, 4, 2, correction_bias=tensor(np.zeros(4, "f")))
