"""What users stored with release 0.1.0 opens, and gives the results that it gave then."""

import json
import pickle
from functools import cache

import ml_dtypes
import numpy as np
import paddle
import pytest
import reference
import stable_reference
from files import CHECKPOINTS, all_tensors, copy_of, expected_of, reshard
from registry import operators_in, signature_of_operator
from stable_reference import under
from tensors import DATA, TOLERANCE, W4A4_TOLERANCE, assert_close, floats, tensor

from paddle_moe_ops import nn
from paddle_moe_ops.checkpoint import quantize_checkpoint

STABLE = DATA / "stable"
LAYERS = json.loads((STABLE / "layers.json").read_text())
STORED = {
    name: dict(np.load(STABLE / f"{name}.npz")) for name in ("layers", "functions", "quantized")
}
FUNCTIONS = list(under("result", STORED["functions"]))
SIGNATURES = {s.partition("(")[0]: s for s in (STABLE / "operators.txt").read_text().splitlines()}
BLOCKS = ["glm4_moe_modelopt", "gpt_oss_modelopt", "nemotron_h_modelopt_fp8"]
# Those that round a value of their own making to NVFP4, where a last bit can change a code.
W4A4 = ("w4a4", "masked_moe_w4a4")

needs_paddle_3 = pytest.mark.skipif(
    paddle.__version__ < "3", reason="release 0.1.0 could export a program only on Paddle 3"
)


def widened(arrays):
    """With 16-bit floats as float32. Paddle gives bfloat16 as uint16."""
    typed = {
        k: a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for k, a in arrays.items()
    }
    return {key: a.astype("f") if a.itemsize == 2 else a for key, a in typed.items()}


def inputs_of(program):
    return list(map(tensor, under("input", STORED[program]).values()))


@cache
def stored_state():
    """Without Paddle: `paddle.save` pickles a dict of arrays, and a table of their names."""
    state = pickle.loads((STABLE / "layers.pdparams").read_bytes())
    return {key: array for key, array in state.items() if isinstance(array, np.ndarray)}


def reference_of_layer(name):
    inputs = under("input", widened(STORED["layers"]))
    return stable_reference.layer(LAYERS[name], under(name, widened(stored_state())), **inputs)


def assert_as_stored(out, file, name, expected, rows=...):
    """Both `out` and the stored result are as near to the reference's `expected` as promised."""
    stored = tensor(STORED[file][f"result.{name}"])
    assert out.dtype == stored.dtype
    if expected.dtype == np.uint8:
        np.testing.assert_array_equal(stored.numpy(), expected)
        np.testing.assert_array_equal(out.numpy(), expected)
        return
    dtype = stored.dtype.name.lower().replace("bf16", "bfloat16").replace("fp", "float")
    tolerance = W4A4_TOLERANCE if name in W4A4 else TOLERANCE[dtype]
    assert_close(stored, expected, dtype, rows, tolerance)
    assert_close(out, expected, dtype, rows, tolerance)
    # Each may be that far from the reference, in opposite directions.
    assert_close(out, floats(stored)[rows], dtype, rows, 2 * tolerance)


@pytest.fixture
def model(device):
    """A parent of every layer, loaded from the file that `paddle.save` wrote."""
    parent = paddle.nn.Layer()
    for name, given in LAYERS.items():
        arguments = {key: value for key, value in given.items() if key != "class"}
        parent.add_sublayer(name, getattr(nn, given["class"])(**arguments))
    assert parent.set_state_dict(paddle.load(str(STABLE / "layers.pdparams"))) == ([], [])
    return parent


def run_layer(model, name, x, *routing):
    return getattr(model, name)(x, *(routing if name == "experts" else ()))


@pytest.mark.parametrize("name", LAYERS)
def test_a_saved_state_dict_gives_its_result(model, name):
    out = run_layer(model, name, *inputs_of("layers"))
    assert_as_stored(out, "layers", name, reference_of_layer(name))


def test_a_saved_state_dict_comes_back_whole(model):
    state = model.state_dict()
    assert list(state) == list(stored_state())
    for key, array in stored_state().items():
        np.testing.assert_array_equal(state[key].numpy(), array, key, strict=True)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("made_by", ["the constructor", "from_pretrained"])
def test_the_state_of_a_checkpoints_block_loads(device, name, made_by):
    """Release 0.1.0 held FP8 matrices in float32, so that is what its state has."""
    layer, expected = expected_of(name)
    if made_by == "from_pretrained":
        block = nn.NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer)
    else:
        block = nn.NVFP4MoE(**json.loads((STABLE / f"{name}.json").read_text()))
    state = dict(np.load(STABLE / f"{name}.npz"))
    assert block.set_state_dict({key: tensor(a) for key, a in state.items()}) == ([], [])
    for dtype in ["bfloat16"] + ["float32"] * (device == "cpu"):
        assert_close(block(tensor(expected["x"], dtype)), expected["out"], dtype)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_result_of_quantize_loads(device, name):
    folder, x = STABLE / f"{name}_quantized", expected_of(f"{name}_bf16")[1]["x"]
    out = nn.NVFP4MoE.from_pretrained(folder, 0)(tensor(x, "bfloat16"))
    assert_as_stored(out, "quantized", name, getattr(stable_reference, name)(folder, x))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_quantize_writes_the_same_tensors(cpu, tmp_path, name):
    source = copy_of(f"{name}_bf16", tmp_path)
    if name == "gpt_oss":
        reshard(source, 2)
    quantize_checkpoint(source, tmp_path / "out")
    written, stored = (
        {key: (a.dtype, a.shape, a.tobytes()) for key, a in all_tensors(folder).items()}
        for folder in (tmp_path / "out", STABLE / f"{name}_quantized")
    )
    assert written == stored


@cache
def outputs_of(program, device):
    """By name. `device` must be the current one."""
    outputs = paddle.jit.load(str(STABLE / "programs" / program))(*inputs_of(program))
    assert all(out.place.is_cpu_place() == (device == "cpu") for out in outputs)
    return dict(zip(under("result", STORED[program]), outputs, strict=True))


@needs_paddle_3
@pytest.mark.parametrize("name", LAYERS)
def test_a_saved_program_of_layers(device, name):
    assert_as_stored(outputs_of("layers", device)[name], "layers", name, reference_of_layer(name))


@needs_paddle_3
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_saved_program_of_functions(device, name):
    arrays, out = widened(STORED["functions"]), outputs_of("functions", device)[name]
    rows = reference.mask(arrays["input.counts"], out.shape[1]) if "masked" in name else ...
    assert_as_stored(out, "functions", name, stable_reference.functions(arrays)[name], rows)


@pytest.mark.parametrize("name", SIGNATURES)
def test_an_operator_keeps_its_signature(name):
    """Exactly: a program that lacks one of an operator's inputs or attributes cannot run it."""
    assert signature_of_operator(name) == SIGNATURES[name]


def test_the_programs_hold_every_pinned_operator():
    """Release 0.1.0 registered 26. The six of expert parallelism could not be traced."""
    assert len(SIGNATURES) == 26 - 6
    held = [operators_in(STABLE / "programs" / name) for name in ("layers", "functions")]
    assert set.union(*held) == set(SIGNATURES)
