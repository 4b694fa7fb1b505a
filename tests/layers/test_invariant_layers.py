"""The layers with `batch_invariant=True`."""

import copy

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, expected_of
from invariance import EXPERTS, TOP_K, assert_invariant, every_call_asks, model_for
from reference import Plain
from tensors import HALF_TYPES, assert_close, floats, rounded, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_block_with_a_gated_16_bit_shared_expert(device, dtype):
    m, rng = model_for(device), np.random.default_rng(0)
    router, gate = (
        rounded(rng.normal(0, m.hidden**-0.5, (n, m.hidden)), dtype) for n in (EXPERTS, 1)
    )
    shared = [Plain(rounded(stack.codes[:1], dtype)) for stack in m.decoded]
    state = {"gate.weight": tensor(router, dtype), "shared_expert_gate.weight": tensor(gate, dtype)}
    for name, weight, plain in zip(PROJECTIONS, m.experts, shared, strict=True):
        state[f"shared_experts.{name}.weight"] = tensor(plain.codes, dtype)
        for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True):
            state[f"experts.{name}.weight{suffix}"] = tensor(array)
    kind = {"num_shared_experts": 1, "shared_gate": True, "unquantized": ["shared_experts"]}
    block = NVFP4MoE(m.hidden, m.width, EXPERTS, TOP_K, **kind, batch_invariant=True)
    block.set_state_dict(state)

    def expected(x, *_):
        ids, scores = reference.route(x @ router.T, TOP_K, "softmax", 0, 1, 1)
        routed = reference.moe(x, m.decoded, ids, scores / scores.sum(1, keepdims=True))
        return routed + reference.sigmoid(x @ gate.T) * reference.expert(x, shared, 0)

    with every_call_asks(True):
        assert_invariant(m, dtype, lambda x, *_: floats(block(tensor(x))), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("qwen3_moe_modelopt", {"moe_block"}),
        ("qwen2_moe_modelopt", set()),  # a gate on shared experts in the stack
        ("glm4_moe_modelopt_float_experts", {"router", "float_moe"}),
        ("nemotron_h_modelopt_latent", {"router", "fused_moe", "gemm"}),
        ("nemotron_h_modelopt_float_latent", {"router", "fused_moe", "float_linear"}),
    ],
)
def test_each_product_of_a_block_gets_the_option(cpu, name, operators, batch_invariant):
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, batch_invariant=batch_invariant)
    with every_call_asks(batch_invariant) as names:
        assert_close(block(tensor(expected["x"], "bfloat16")), expected["out"], "bfloat16")
    assert names >= operators


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}])
def test_the_other_constructors_and_their_copies(cpu, options):
    rng = np.random.default_rng(0)
    x, router = tensor(rng.standard_normal((3, 32), "f")), rng.standard_normal((32, 4), "f")
    stacks = rng.standard_normal((3, 4, 32, 32), "f")
    routing = map(tensor, reference.random_routing(rng, 3, 4, 2))
    for layer, *inputs in (
        (NVFP4MoE.from_float(router, *stacks, 2, **options), x),
        (NVFP4Linear.from_float(stacks[0, 0], **options), x),
        (NVFP4Experts(32, 32, 4, **options), x, *routing),
    ):
        assert ("batch_invariant=True" in repr(layer)) == bool(options)
        with every_call_asks(bool(options)):
            layer(*inputs)
            copy.deepcopy(layer)(*inputs)


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_an_exported_program_keeps_the_option(cpu, tmp_path):
    name = "nemotron_h_modelopt_float_latent"
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, batch_invariant=True)
    spec = paddle.static.InputSpec([None, block.config.hidden_size], "bfloat16")
    paddle.jit.save(block, str(tmp_path / "model"), input_spec=[spec])
    program = paddle.jit.load(str(tmp_path / "model"))
    assert_close(program(tensor(expected["x"], "bfloat16")), expected["out"], "bfloat16")
    attributes = [op.attrs() for op in program.program().global_block().ops]
    assert {a["batch_invariant"] for a in attributes if "batch_invariant" in a} == {True}
