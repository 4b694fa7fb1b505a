"""Every family and layout, against transformers' own block on the producers' own files."""

from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, COMPOSED, WEIGHTS, altered, copy_of, edit, expected_of, read_tensors
from reference_fp8 import expected_once_loaded
from tensors import (
    HALF_TYPES,
    W4A4_TOLERANCE,
    assert_close,
    captured,
    overwrite,
    relative_error,
    tensor,
)

from paddle_moe_ops.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.checkpoint.load import stack_of
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.nn import NVFP4MoE

ALL = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.name not in COMPOSED)
QUANTIZED = [name for name in ALL if not name.endswith("bf16")]
FLOAT = [name for name in ALL if "out_nvfp4" in expected_of(name)[1]]
# One of each way in which a block's parts go together.
STRUCTURES = [
    "qwen2_moe_modelopt",
    "qwen3_5_moe_modelopt",
    "gpt_oss_modelopt",
    "llama4_modelopt",
    "nemotron_h_modelopt_latent",
    "nemotron_h_modelopt_float_latent",
    "glm4_moe_modelopt_float_experts",
]
ROW_SCALES = ["gpt_oss_mxfp4", "deepseek_v3_ct_mxfp4"]  # which have no activation scales


def load(name):
    layer, expected = expected_of(name)
    return NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer), expected["x"], expected["out"]


def widened(values):
    if isinstance(values, tuple):
        return reference.Weight(*values).decode()
    return values.astype("f")


def run_in_numpy(reader, x, stored=None, activation=None):
    """The block, from what the reader gives. W4A4 takes its scales from the `stored` tensors.

    `activation` is a name and a limit, in place of the reader's.
    """
    c, family = reader.config, reader.family
    name, *limit = activation or [c.activation, c.limit]

    def multiply(x, weight):
        if stored and isinstance(weight.values, tuple):
            module = weight.name[:-6] if weight.name.endswith(".weight") else f"{weight.name}_"
            x = reference.round_activations(x, stored[f"{module}input_scale"].item())
        return x @ widened(weight.values).T

    def mlp(x, expert):
        def project(x, role):
            y = multiply(x, reader.weights(role)[expert])
            return y + reader.biases(role)[expert] if family.expert_biases else y

        up = project(x, "up")
        pair = (project(x, "gate"), up) if "gate" in family.projections else (up, 1)
        return project(reference.activate(name, *pair, *limit), "down")

    logits = x @ widened(reader.router()).T + (reader.router_bias() if family.router_bias else 0)
    bias = reader.correction_bias() if c.correction_bias else 0
    ids, scores = reference.route(logits, c.top_k, c.scoring, bias, c.n_group, c.topk_group)
    scores *= c.routed_scaling_factor / (scores.sum(-1, keepdims=True) if c.renormalize else 1)
    latent = reader.latent()
    inner = multiply(x, latent[0]) if latent else x
    out = np.zeros(inner.shape)
    for expert in range(c.num_experts):
        weight = (scores * (ids == expert)).sum(-1, keepdims=True)
        out += mlp(weight * inner, expert) if family.weighs_input else weight * mlp(inner, expert)
    out = multiply(out, latent[1]) if latent else out
    if c.num_shared_experts:
        gate = reader.shared_gate()
        out += mlp(x, -1) * (1 if gate is None else reference.sigmoid(x @ widened(gate).T))
    return out


def test_every_family_has_a_checkpoint():
    tested = {Checkpoint(CHECKPOINTS / name).architecture.model_type for name in (*ALL, *COMPOSED)}
    assert set(FAMILIES) - tested == {"kimi_k2"}  # which the last test has


@pytest.mark.parametrize("name", ALL)
def test_the_reader(name):
    layer, expected = expected_once_loaded(name)
    reader = MoEReader(Checkpoint(CHECKPOINTS / name), layer)
    assert relative_error(run_in_numpy(reader, expected["x"]), expected["out"]) < 1e-5


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", QUANTIZED)
def test_the_layer(device, name, dtype):
    layer, expected = expected_once_loaded(name)
    block, x = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer), tensor(expected["x"], dtype)
    assert_close(block(x), expected["out"], dtype)
    np.testing.assert_array_equal(np.sort(block.route(x)[0].numpy()), expected["topk_ids"])


@pytest.mark.parametrize("name", FLOAT)
def test_floats_are_quantized_on_load(device, name):
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer)
    assert_close(block(tensor(expected["x"], "float16")), expected["out_nvfp4"], "float16")


@pytest.mark.parametrize("name", STRUCTURES)
def test_w4a4_rounds_the_inputs_of_quantized_matrices_alone(device, name):
    (layer, expected), folder = expected_of(name), CHECKPOINTS / name
    block, x = NVFP4MoE.from_pretrained(folder, layer, precision="w4a4"), expected["x"]
    out = run_in_numpy(MoEReader(Checkpoint(folder), layer), x, read_tensors(folder / WEIGHTS))
    assert_close(block(tensor(x, "float16")), out, "float16", tolerance=W4A4_TOLERANCE)


@pytest.mark.parametrize("name", STRUCTURES + ROW_SCALES)
def test_a_state_is_saved_loaded_moved_and_cast(device, name, tmp_path):
    paddle.set_device("cpu")
    block, x, expected = load(name)
    paddle.save(paddle.nn.LayerList([block]).state_dict(), str(tmp_path / "state"))
    fresh = paddle.nn.LayerList([NVFP4MoE(**asdict(block.config))])
    assert fresh.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    fresh.to(device=device, dtype="float16")
    paddle.set_device(device)
    out = fresh[0](tensor(x.reshape(2, 8, -1), "float16"))
    assert_close(out, expected.reshape(2, 8, -1), "float16")
    assert fresh[0](tensor(x[:0], "float16")).shape == [0, 96]


@pytest.mark.parametrize("name", STRUCTURES + ROW_SCALES)
def test_forward_can_be_captured(gpu, name):
    block, x, expected = load(name)
    placeholder = tensor(np.zeros_like(x), "bfloat16")
    with captured(lambda: block(placeholder)) as replay:
        overwrite(placeholder, tensor(x, "bfloat16"))
        assert_close(replay(), expected, "bfloat16")


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("name", STRUCTURES + ROW_SCALES)
def test_a_program_has_no_operator_but_ours(cpu, name, tmp_path):
    block, x, expected = load(name)
    spec = paddle.static.InputSpec([None, 96], "float32")
    paddle.jit.save(block, str(tmp_path / "model"), input_spec=[spec])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert_close(loaded(tensor(x)), expected, "float32")
    names = {op.name() for op in loaded.program().global_block().ops}
    assert {name for name in names if name.startswith("pd_op.")} <= {"pd_op.data", "pd_op.fetch"}


@pytest.mark.parametrize(
    ("hidden_act", "activation"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")]
)
def test_another_activation(cpu, tmp_path, hidden_act, activation):
    edit((folder := copy_of("mixtral_modelopt", tmp_path)) / "config.json", hidden_act=hidden_act)
    block, x = NVFP4MoE.from_pretrained(folder, 0), expected_of("mixtral_modelopt")[1]["x"]
    assert block.config.activation == activation
    assert_close(block(tensor(x)), run_in_numpy(MoEReader(Checkpoint(folder), 0), x), "float32")


def test_swiglu_limit(device):
    folder = CHECKPOINTS.parent / "cases/swiglu_limit"
    expected = np.load(folder / "expected.npz")
    block = NVFP4MoE.from_pretrained(folder, int(expected["layer"]))
    assert_close(block(tensor(expected["x"], "float16")), expected["out"], "float16")


@pytest.mark.parametrize("name", [name for name in QUANTIZED if "nemotron" not in name])
def test_swiglu_limit_is_heeded_in_every_gated_family(device, tmp_path, name):
    config = Checkpoint(folder := copy_of(name, tmp_path)).config
    edit(folder / "config.json", text_config=config.get("text_config", {}) | {"swiglu_limit": 0.5})
    layer, unclamped = expected_of(name)
    x, reader = unclamped["x"], MoEReader(Checkpoint(CHECKPOINTS / name), layer)
    activation = "swigluoai" if name.startswith(("gpt_oss", "minimax_m3")) else "clamped_swiglu"
    expected = run_in_numpy(reader, x, activation=(activation, 0.5))
    assert relative_error(unclamped["out"], expected) > 0.1
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(x, "float16"))
    assert_close(out, expected, "float16")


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
