"""Every family and layout, against transformers' own block on the producers' own files."""

import ml_dtypes
import numpy as np
import pytest
import reference
from files import CHECKPOINTS, altered, copy_of, edit, expected_of
from tensors import HALF_TYPES, assert_close, relative_error, tensor

from paddle_moe_ops.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.checkpoint.load import stack_of
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.nn import NVFP4MoE

ALL = sorted(folder.name for folder in CHECKPOINTS.iterdir())
QUANTIZED = [name for name in ALL if not name.endswith("bf16")]
FLOAT = [name for name in ALL if "out_nvfp4" in expected_of(name)[1]]


def widened(values):
    if isinstance(values, tuple):
        return reference.Weight(*values).decode()
    return (values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values).astype("f")


def run_in_numpy(reader, x):
    """The block, from what the reader gives."""
    c, family = reader.config, reader.family

    def mlp(x, expert):
        def project(x, role):
            y = x @ widened(reader.weights(role)[expert].values).T
            return y + reader.biases(role)[expert] if family.expert_biases else y

        up = project(x, "up")
        pair = (project(x, "gate"), up) if "gate" in family.projections else (up, 1)
        return project(reference.activate(c.activation, *pair), "down")

    logits = x @ widened(reader.router()).T + (reader.router_bias() if family.router_bias else 0)
    bias = reader.correction_bias() if c.correction_bias else 0
    ids, scores = reference.route(logits, c.top_k, c.scoring, bias, c.n_group, c.topk_group)
    scores *= c.routed_scaling_factor / (scores.sum(-1, keepdims=True) if c.renormalize else 1)
    latent = [widened(weight.values).T for weight in reader.latent()]
    inner = x @ latent[0] if latent else x
    out = np.zeros(inner.shape)
    for expert in range(c.num_experts):
        weight = (scores * (ids == expert)).sum(-1, keepdims=True)
        out += mlp(weight * inner, expert) if family.weighs_input else weight * mlp(inner, expert)
    out = out @ latent[1] if latent else out
    if c.num_shared_experts:
        gate = reader.shared_gate()
        out += mlp(x, -1) * (1 if gate is None else reference.sigmoid(x @ widened(gate).T))
    return out


def test_every_family_has_a_checkpoint():
    tested = {Checkpoint(CHECKPOINTS / name).architecture.model_type for name in ALL}
    assert set(FAMILIES) - tested == {"kimi_k2"}  # which the last test has


@pytest.mark.parametrize("name", ALL)
def test_the_reader(name):
    layer, expected = expected_of(name)
    reader = MoEReader(Checkpoint(CHECKPOINTS / name), layer)
    assert relative_error(run_in_numpy(reader, expected["x"]), expected["out"]) < 1e-5


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", QUANTIZED)
def test_the_layer(device, name, dtype):
    layer, expected = expected_of(name)
    block, x = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer), tensor(expected["x"], dtype)
    assert_close(block(x), expected["out"], dtype)
    np.testing.assert_array_equal(np.sort(block.route(x)[0].numpy()), expected["topk_ids"])


@pytest.mark.parametrize("name", FLOAT)
def test_floats_are_quantized_on_load(device, name):
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer)
    assert_close(block(tensor(expected["x"], "float16")), expected["out_nvfp4"], "float16")


def test_a_shared_mlp_that_ends_within_an_expert():
    """This one is 48 wide, beside experts of 32."""
    reader = MoEReader(Checkpoint(CHECKPOINTS / "qwen2_moe_modelopt"), 0)
    roles = ("gate", "up", "down")
    stacks = [reference.Weight(*stack_of(r, reader.routed(r), reader.shared(r))) for r in roles]
    x = expected_of("qwen2_moe_modelopt")[1]["x"]
    gate, up, down = (widened(reader.shared(role).values).T for role in roles)
    both = reference.moe(x, stacks, np.tile([8, 9], (len(x), 1)), np.ones((len(x), 2)))
    assert relative_error(both, reference.activate("silu", x @ gate, x @ up) @ down) < 1e-5


@pytest.mark.parametrize("prefix", ["model.language_model.", "model."])
def test_kimi_under_its_other_names(cpu, tmp_path, prefix):
    folder = copy_of("kimi_k25_modelopt", tmp_path)
    with altered(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("language_model.model.", prefix)] = tensors.pop(name)
    text = Checkpoint(folder).config["text_config"]
    edit(folder / "config.json", text_config=text | {"model_type": "kimi_k2"})
    layer, expected = expected_of("kimi_k25_modelopt")
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")
