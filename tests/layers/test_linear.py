import copy

import ml_dtypes
import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, WEIGHTS, read_tensors
from reference_quantizer import round_trip
from tensors import HALF_TYPES, assert_close, captured, floats, overwrite, rounded, tensor

from paddle_moe_ops.nn import NVFP4Linear

PRECISIONS = ["w4a16", "w4a4"]
INPUTS, OUTPUTS = 80, 48
X = rounded(np.random.default_rng(1).normal(size=(2, 3, INPUTS)), "bfloat16")


def random_layer(precision="w4a16", seed=0):
    """The layer, its state, and what it should give for X."""
    rng = np.random.default_rng(seed)
    weight, bias = reference.random_weight(rng, OUTPUTS, INPUTS), rng.standard_normal(OUTPUTS, "f")
    state = dict(zip(("weight", "weight_scale", "weight_scale_2"), weight, strict=True), bias=bias)
    x = X
    if precision == "w4a4":
        state["input_scale"] = np.array(rng.uniform(0.002, 0.004), np.float32)
        x = reference.round_activations(X, state["input_scale"])
    layer = NVFP4Linear(INPUTS, OUTPUTS, precision=precision)
    assert layer.set_state_dict(state) == ([], [])
    return layer, state, x @ weight.decode().T + bias


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_any_leading_axes(device, precision, dtype):
    layer, _, expected = random_layer(precision)
    for index in (np.s_[:], 0, (1, 2)):
        assert_close(layer(tensor(X[index], dtype)), expected[index], dtype)
    assert layer(tensor(X[0, :0], dtype)).shape == [0, OUTPUTS]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_forward_can_be_captured(gpu, precision):
    layer, _, expected = random_layer(precision)
    placeholder = tensor(np.zeros_like(X), "bfloat16")
    with captured(lambda: layer(placeholder)) as replay:
        overwrite(placeholder, tensor(X, "bfloat16"))
        assert_close(replay(), expected, "bfloat16")


def test_it_takes_a_module_of_a_checkpoint(device):
    module = "model.layers.1.mlp.shared_experts.down_proj."
    stored = read_tensors(CHECKPOINTS / "glm4_moe_modelopt" / WEIGHTS)
    state = {key.removeprefix(module): stored[key] for key in stored if key.startswith(module)}
    state["weight_scale"] = state["weight_scale"].view(np.uint8)
    layer = NVFP4Linear(64, 96, bias=False, precision="w4a4")
    assert layer.set_state_dict(state) == ([], [])
    weight = reference.Weight(state["weight"], state["weight_scale"], state["weight_scale_2"])
    x = X[0, :, :64]
    expected = reference.round_activations(x, state["input_scale"]) @ weight.decode().T
    assert_close(layer(tensor(x, "bfloat16")), expected, "bfloat16")


def test_it_takes_arrays_of_ml_dtypes(cpu):
    _, state, expected = random_layer()
    bias = state["bias"].astype(ml_dtypes.bfloat16)
    scales = state["weight_scale"].view(ml_dtypes.float8_e4m3fn)
    layer = NVFP4Linear(INPUTS, OUTPUTS)
    assert layer.set_state_dict(state | {"bias": bias, "weight_scale": scales}) == ([], [])
    assert_close(layer(tensor(X)), expected - state["bias"] + bias.astype("f"), "float32")


def test_it_loads_onto_a_device_that_is_not_the_current_one(gpu):
    _, state, expected = random_layer()
    layer, x = NVFP4Linear(INPUTS, OUTPUTS), tensor(X, "bfloat16")
    paddle.set_device("cpu")
    layer.set_state_dict(state)
    paddle.set_device(gpu)
    assert_close(layer(x), expected, "bfloat16")


def test_a_parent_of_two_is_saved_loaded_moved_and_cast(device, tmp_path):
    paddle.set_device("cpu")
    cases = [random_layer(precision, seed) for seed, precision in enumerate(PRECISIONS)]
    parent = paddle.nn.LayerList([layer for layer, _, _ in cases])
    paddle.save(parent.state_dict(), str(tmp_path / "state"))
    fresh = paddle.nn.LayerList([NVFP4Linear(INPUTS, OUTPUTS, precision=p) for p in PRECISIONS])
    assert not floats(fresh[1](tensor(X))).any()
    assert fresh.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    fresh = copy.deepcopy(fresh)
    fresh.to(device=device, dtype="float16")
    paddle.set_device(device)
    for layer, (_, state, expected) in zip(fresh, cases, strict=True):
        assert_close(layer(tensor(X, "float16")), expected, "float16")
        np.testing.assert_equal({k: v.numpy() for k, v in layer.state_dict().items()}, state)


@pytest.mark.parametrize("bias", [True, False])
def test_from_a_float_layer(cpu, bias):
    rng = np.random.default_rng(0)
    weight, offset = rng.standard_normal((INPUTS, OUTPUTS), "f"), rng.standard_normal(OUTPUTS, "f")
    linear = paddle.nn.Linear(INPUTS, OUTPUTS, bias_attr=None if bias else False)
    linear.weight.set_value(weight)
    if bias:
        linear.bias.set_value(offset)
    layer = NVFP4Linear.from_float(linear)
    assert_close(layer(tensor(X)), X @ round_trip(weight) + bias * offset, "float32")
    layer = NVFP4Linear.from_float(linear, precision="w4a4", input_scale=0.002)
    expected = reference.round_activations(X, 0.002) @ round_trip(weight) + bias * offset
    assert_close(layer(tensor(X)), expected, "float32")


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_traced_layer_takes_a_state_and_is_exported(cpu, tmp_path, precision):
    (layer, _, first), (_, state, second) = (random_layer(precision, seed) for seed in (0, 1))
    spec = paddle.static.InputSpec([None, None, INPUTS], "float32")
    layer = paddle.jit.to_static(layer, input_spec=[spec], full_graph=True)
    assert_close(layer(tensor(X)), first, "float32")
    layer.set_state_dict(state)
    paddle.jit.save(layer, str(tmp_path / "model"))
    for program in (layer, paddle.jit.load(str(tmp_path / "model"))):
        assert_close(program(tensor(X)), second, "float32")


@pytest.mark.parametrize("scale", [0, -1, 1e-42, np.inf, np.nan])
def test_a_bad_input_scale_is_named(cpu, scale):
    layer, state, expected = random_layer("w4a4")
    with pytest.raises(ValueError, match="input_scale must be a positive, normal number, but is"):
        layer.set_state_dict(state | {"input_scale": np.array(scale, np.float32)})
    assert_close(layer(tensor(X)), expected, "float32")


def test_repr(cpu):
    assert repr(NVFP4Linear(32, 16, precision="w4a4")) == (
        "NVFP4Linear(in_features=32, out_features=16, bias=True, precision=w4a4)"
    )


class Adapted(paddle.nn.Linear):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NVFP4Linear(32, 10), "out_features must be a positive multiple of 16, but is 10"),
        (lambda: NVFP4Linear.from_float(Adapted(16, 16)), "plain paddle.nn.Linear, but is Adapted"),
        (lambda: NVFP4Linear.from_float(np.full((16, 16), np.nan, "f")), "linear holds NaN"),
        (
            lambda: NVFP4Linear.from_float(np.ones((16, 16), "f"), precision="w4a4"),
            "input_scale must be given for precision 'w4a4'",
        ),
    ],
)
def test_wrong_arguments(cpu, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
