"""What users' code and files rely on. tests/data/stable has the record."""

import importlib
import inspect
import json

import numpy as np
import paddle
import pytest
import reference
from files import WEIGHTS, expected_of, read_tensors
from tensors import DATA, assert_close, tensor

from paddle_moe_ops.nn import NVFP4MoE

STABLE = DATA / "stable"
PACKAGES = ["checkpoint", "compat", "distributed", "functional", "nn", "quantization"]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("paddle_moe_ops")


def signature_of(function):
    """Without the annotations, whose text depends on the versions of Python and Paddle."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, value):
    if inspect.isclass(value):
        yield name
        members = {}
        for owner in filter(is_ours, reversed(value.__mro__)):
            members |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
        for key, member in sorted(members.items()):
            # A class with private fields is only ever returned.
            is_constructor = key == "__init__" and inspect.isfunction(member)
            if not key.startswith("_") or (is_constructor and ", _" not in signature_of(member)):
                yield from describe(f"{name}.{key}", getattr(member, "__func__", member))
    else:
        yield name + (signature_of(value) if inspect.isfunction(value) else "")


def public_interface():
    for package in PACKAGES:
        module = importlib.import_module(f"paddle_moe_ops.{package}")
        for name in sorted(module.__all__):
            yield from describe(f"{package}.{name}", getattr(module, name))


def test_public_names_and_signatures():
    assert list(public_interface()) == (STABLE / "interface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["glm4_moe_modelopt", "gpt_oss_modelopt"])
def test_a_stored_state_dict_loads(device, name):
    block = NVFP4MoE(**json.loads((STABLE / f"{name}.json").read_text()))
    state = {key: paddle.to_tensor(a) for key, a in np.load(STABLE / f"{name}.npz").items()}
    assert block.set_state_dict(state) == ([], [])
    _, expected = expected_of(name)
    assert_close(block(tensor(expected["x"], "bfloat16")), expected["out"], "bfloat16")


def test_a_stored_result_of_quantize_loads(device):
    folder, x = STABLE / "mixtral_quantized", expected_of("mixtral_bf16")[1]["x"]
    stored, prefix = read_tensors(folder / WEIGHTS), "model.layers.0.block_sparse_moe"

    def stack(matrix):
        codes, scales, global_scale = (
            np.stack([stored[f"{prefix}.experts.{e}.{matrix}.{key}"] for e in range(4)])
            for key in ("weight", "weight_scale", "weight_scale_2")
        )
        return reference.Weight(codes, scales.view(np.uint8), global_scale)

    logits = x @ stored[f"{prefix}.gate.weight"].astype("f").T
    ids, scores = reference.route(logits, 2, "softmax", 0, 1, 1)
    weights = scores / scores.sum(-1, keepdims=True)
    expected = reference.moe(x, [stack(matrix) for matrix in ("w1", "w3", "w2")], ids, weights)
    assert_close(NVFP4MoE.from_pretrained(folder, 0)(tensor(x, "bfloat16")), expected, "bfloat16")
