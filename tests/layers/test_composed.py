"""The blocks that also run Paddle's own operators: DeepSeek-V2, Gemma-4 and ERNIE-4.5-VL."""

import copy
from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, COMPOSED, altered, copy_of, edit, expected_of
from invariance import every_call_asks
from layouts import as_transformers_5_holds_ernie_vl, relayout
from tensors import HALF_TYPES, TOLERANCE, assert_close, floats, tensor

from paddle_moe_ops.checkpoint import quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
ERNIE = "ernie4_5_vl_moe_modelopt"
TYPES = np.arange(16) % 3  # 0 is text, 1 an image and 2 a video


def case(name, dtype="float32", shape=(16,)):
    """The keywords of a call, and transformers' result."""
    _, expected = expected_of(name)
    inputs, out = {"x": tensor(expected["x"].reshape(*shape, 96), dtype)}, expected["out"]
    if name == ERNIE:
        inputs["token_type_ids"] = tensor(TYPES.reshape(shape))
        out = np.where(TYPES[:, None], expected["image_out"], out)
    return inputs, out.reshape(*shape, 96)


def assert_equals_transformers(name, dtype, **options):
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, 0, **options)
    inputs, out = case(name, dtype, (2, 8))
    # Gemma's norm is one more rounding, and Paddle 2 rounds to bfloat16 by truncating.
    tolerance = TOLERANCE[dtype] * (1.5 if "gemma" in name else 1)
    assert_close(block(**inputs), out, dtype, tolerance=tolerance)
    ids = block.route(inputs["x"])[0].numpy().reshape(16, -1)
    np.testing.assert_array_equal(np.sort(ids), expected_of(name)[1]["topk_ids"])
    assert block(**{key: t[:0] for key, t in inputs.items()}).shape == [0, 8, 96]


@pytest.mark.parametrize("dtype", [*HALF_TYPES, "float32"])
@pytest.mark.parametrize("name", [*COMPOSED, ERNIE])
def test_against_transformers(name, dtype):
    assert_equals_transformers(name, dtype)


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2's own kernels do not run on Hopper")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", [*COMPOSED, ERNIE])
def test_on_a_gpu(gpu, name, dtype, batch_invariant):
    assert_equals_transformers(name, dtype, batch_invariant=batch_invariant)
    if batch_invariant:
        assert_rows_keep_their_bits(name, dtype)


@pytest.mark.parametrize("name", [*COMPOSED, ERNIE])
def test_states_copies_and_batch_invariance(name):
    block, (inputs, out) = NVFP4MoE.from_pretrained(CHECKPOINTS / name, 0), case(name)
    fresh = NVFP4MoE(**asdict(block.config), batch_invariant=True)
    assert fresh.set_state_dict(block.state_dict()) == ([], [])
    with every_call_asks(True):
        assert_close(copy.deepcopy(fresh)(**inputs), out, "float32")


def assert_rows_keep_their_bits(name, dtype):
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, 0, batch_invariant=True)
    x = np.random.default_rng(0).standard_normal((256, 96))

    def run(rows):
        types = {"token_type_ids": tensor(np.arange(256)[rows] % 3)} if name == ERNIE else {}
        return floats(block(tensor(x[rows], dtype), **types))

    in_threes = [run(slice(first, first + 3)) for first in range(0, 256, 3)]
    np.testing.assert_array_equal(np.concatenate(in_threes), run(slice(None)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", [*COMPOSED, ERNIE])
def test_a_token_has_the_same_bits_in_any_batch(name, dtype):
    assert_rows_keep_their_bits(name, dtype)


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("name", [*COMPOSED, ERNIE])
def test_export(tmp_path, name):
    class Parent(paddle.nn.Layer):
        def forward(self, x, token_type_ids=None):
            return self.block(x, token_type_ids=token_type_ids)

    parent, (inputs, out) = Parent(), case(name)
    parent.block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, 0)
    specs = [paddle.static.InputSpec([None, *t.shape[1:]], t.dtype) for t in inputs.values()]
    paddle.jit.save(parent, str(tmp_path / "model"), input_spec=specs)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(*inputs.values()), out, "float32")


def test_deepseek_v2_has_groups_only_if_its_method_says_so(tmp_path):
    name = "deepseek_v2_modelopt"
    edit((folder := copy_of(name, tmp_path)) / "config.json", topk_method="greedy")
    block, expected = NVFP4MoE.from_pretrained(folder, 0), expected_of(name)[1]
    logits = expected["x"] @ block.state_dict()["gate.weight"].numpy().T
    ids = block.route(tensor(expected["x"]))[0].numpy()
    np.testing.assert_array_equal(ids, reference.route(logits, 3, "softmax", 0, 1, 1)[0])
    # So the stored case tells ranking by the best score from both of the other rules.
    for other in (ids, reference.route(logits, 3, "softmax", 0, 4, 2)[0]):
        assert (np.sort(other) != expected["topk_ids"]).any()


@pytest.mark.parametrize("stack", [None, "modelopt"])
def test_ernie_under_transformers_5_names_and_baidus_config(tmp_path, stack):
    with altered(folder := copy_of(ERNIE, tmp_path)) as tensors:
        as_transformers_5_holds_ernie_vl(tensors)
        relayout(tensors, stack=stack, fused="gate_up_proj")
    flat = {"hidden_size": 96, "moe_num_experts": [4, 4], "moe_intermediate_size": [48, 32]}
    flat |= {"moe_k": 2, "moe_num_shared_experts": 1, "text_config": None}
    edit(folder / "config.json", model_type="ernie4_5_moe_vl", **flat)
    inputs, out = case(ERNIE)
    assert_close(NVFP4MoE.from_pretrained(folder, 0)(**inputs), out, "float32")
    assert main(["inspect", str(folder)]) == 0


@pytest.mark.parametrize("first", [0, 4], ids=["all", "image experts"])
def test_ernie_in_floats(tmp_path, first):
    with altered(folder := copy_of(ERNIE, tmp_path)) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            if not first or (".experts." in name and int(name.split(".")[5]) >= first):
                parts = (tensors.pop(name + suffix) for suffix in ("", "_scale", "_scale_2"))
                tensors[name] = reference.Weight(*parts).decode()
    if not first:
        (folder / "hf_quant_config.json").unlink()
        edit(folder / "config.json", quantization_config=None)
        quantize_checkpoint(folder, folder := tmp_path / "out")
    block, (inputs, out) = NVFP4MoE.from_pretrained(folder, 0), case(ERNIE)
    assert block.config.unquantized == (("image_experts",) if first else ())
    assert_close(block(**inputs), out, "float32")  # quantizing again finds the same codes


def test_token_types_are_checked():
    block, x = NVFP4MoE.from_pretrained(CHECKPOINTS / ERNIE, 0), case(ERNIE)[0]["x"]
    with pytest.raises(ValueError, match=r"token_type_ids must have shape \[16\], but has \[1\]"):
        block(x, token_type_ids=tensor(TYPES[:1]))
    with pytest.raises(TypeError, match="token_type_ids must be a tensor"):
        block(x, token_type_ids=TYPES)
    with pytest.raises(ValueError, match="is for a block with image experts"):
        block.image(x, token_type_ids=tensor(TYPES))
