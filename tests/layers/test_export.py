"""Layers that were traced, and the programs that `paddle.jit.save` makes of them."""

import copy
import json
import re
from dataclasses import asdict

import numpy as np
import paddle
import pytest
from programs import run_elsewhere
from tensors import DATA, assert_close, floats, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4MoE

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")

QWEN, DEEPSEEK = (DATA / f"checkpoints/{name}_modelopt" for name in ("qwen3_moe", "deepseek_v3"))


class Pair(paddle.nn.Layer):
    def __init__(self, first, second):
        super().__init__()
        # A trainable parameter ahead of our operators, which have no gradient.
        self.gain = self.create_parameter(
            [256], default_initializer=paddle.nn.initializer.Constant(1)
        )
        self.first, self.second = first, second

    def forward(self, x, y):
        return self.first(x * self.gain), self.second(y)


def load(folder, layer):
    expected = np.load(folder / "expected.npz")
    return NVFP4MoE.from_pretrained(folder, layer), expected["x"], expected[f"layer{layer}.out"]


def specs(count):
    return [paddle.static.InputSpec([None, 256], "float32", f"x{i}") for i in range(count)]


def traced(block, x, full_graph=True):
    block = paddle.jit.to_static(block, input_spec=specs(1), full_graph=full_graph)
    block(tensor(x))
    return block


def arrays(layer):
    return {name: value.numpy() for name, value in layer.state_dict().items()}


def assert_runs_elsewhere(folder, inputs, expected):
    process = run_elsewhere(folder, *inputs)
    assert process.returncode == 0, process.stderr
    wanted = [out[:tokens] for tokens in (1, 20) for out in expected]
    for out, rows in zip(np.load(folder / "outputs.npz").values(), wanted, strict=True):
        assert_close(tensor(out), rows, "float32")


def test_a_saved_block_runs_in_a_fresh_process(cpu, tmp_path):
    block, x, expected = load(DEEPSEEK, 1)
    paddle.jit.save(block, str(tmp_path / "model"), input_spec=specs(1))
    assert_runs_elsewhere(tmp_path, [x], [expected])
    # The weights are there once, and in four bits.
    size = (tmp_path / "model.pdiparams").stat().st_size
    assert block.experts.nbytes < size < 1.05 * block.experts.nbytes
    assert_close(block(tensor(x)), expected, "float32")


def test_a_saved_parent_of_two_runs_in_a_fresh_process(cpu, tmp_path):
    blocks, inputs, expected = zip(load(QWEN, 0), load(DEEPSEEK, 1), strict=True)
    paddle.jit.save(Pair(*blocks), str(tmp_path / "model"), input_spec=specs(2))
    assert_runs_elsewhere(tmp_path, inputs, expected)


@pytest.fixture(scope="module")
def run_of_another_layout(tmp_path_factory):
    paddle.set_device("cpu")
    tmp_path = tmp_path_factory.mktemp("program")
    block, x, _ = load(QWEN, 0)
    paddle.jit.save(block, str(tmp_path / "model"), input_spec=specs(1))
    program = json.loads((tmp_path / "model.json").read_text())
    operators = program["program"]["regions"][0]["blocks"][0]["ops"]
    (moe,) = (op for op in operators if op["#"].endswith("moe_ops_fused_moe_v2"))
    (layout,) = (attribute["AT"] for attribute in moe["A"] if attribute["N"] == "layout")
    layout["D"] += 1
    (tmp_path / "model.json").write_text(json.dumps(program))
    return run_elsewhere(tmp_path, x), tmp_path


def test_a_program_of_another_layout_is_refused(run_of_another_layout):
    process, folder = run_of_another_layout
    assert process.returncode != 0
    assert "moe_ops_fused_moe" in process.stderr
    assert not (folder / "outputs.npz").exists()


def test_the_refusal_is_an_exception_that_names_the_layouts(run_of_another_layout):
    process, _ = run_of_another_layout
    assert process.returncode == 1
    assert re.search(r"packed in layout \d+, but this release reads layout \d+", process.stderr)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_saving_for_16_bits_and_any_batch(cpu, tmp_path, dtype):
    block, x, expected = load(DEEPSEEK, 1)
    spec = paddle.static.InputSpec([None, None, 256], dtype)
    paddle.jit.save(block, str(tmp_path / "model"), input_spec=[spec])
    out = paddle.jit.load(str(tmp_path / "model"))(tensor(x[:6].reshape(2, 3, -1), dtype))
    assert_close(out, expected[:6].reshape(2, 3, -1), dtype)


def test_saving_experts_alone(cpu, tmp_path):
    golden = np.load(QWEN / "expected.npz")
    state = load(QWEN, 0)[0].state_dict()
    del state["gate.weight"]
    experts = NVFP4Experts(256, 128, 8)
    experts.set_state_dict({key.removeprefix("experts."): value for key, value in state.items()})
    routing = [paddle.static.InputSpec([None, 2], dtype) for dtype in ("int32", "float32")]
    paddle.jit.save(experts, str(tmp_path / "model"), input_spec=[*specs(1), *routing])
    inputs = (tensor(golden[key]) for key in ("x", "layer0.topk_ids", "layer0.topk_weights"))
    out = paddle.jit.load(str(tmp_path / "model"))(*inputs)
    assert_close(out, golden["layer0.out"], "float32")


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_saving_blocks_that_are_not_packed_yet(cpu, tmp_path):
    cases = [load(QWEN, layer) for layer in (0, 1)]
    pair = Pair(NVFP4MoE(256, 128, 8, 2), NVFP4MoE(256, 128, 8, 2))
    for block, (source, _, _) in zip((pair.first, pair.second), cases, strict=True):
        state = source.state_dict()
        block.set_state_dict(state)
        block.set_state_dict({"gate.weight": state["gate.weight"]})
    paddle.jit.save(pair, str(tmp_path / "model"), input_spec=specs(2))
    outputs = paddle.jit.load(str(tmp_path / "model"))(*(tensor(x) for _, x, _ in cases))
    for out, (_, _, expected) in zip(outputs, cases, strict=True):
        assert_close(out, expected, "float32")


@pytest.mark.filterwarnings("ignore:.*(full_graph|is_contiguous)")
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("router_type", ["bfloat16", "float32"])
def test_a_traced_block_runs_and_saves_its_new_state(cpu, tmp_path, full_graph, router_type):
    source, x, expected = load(QWEN, 1)
    state = source.state_dict()
    state["gate.weight"] = tensor(floats(state["gate.weight"]), router_type)
    block = traced(load(QWEN, 0)[0], x, full_graph)
    assert block.set_state_dict(state) == ([], [])
    assert_close(block(tensor(x)), expected, "float32")
    paddle.jit.save(block, str(tmp_path / "model"))
    assert_close(paddle.jit.load(str(tmp_path / "model"))(tensor(x)), expected, "float32")


def test_a_parent_that_was_traced_blank_takes_a_state(cpu):
    blocks, inputs, expected = zip(load(QWEN, 0), load(DEEPSEEK, 1), strict=True)
    pair = Pair(*(NVFP4MoE(**asdict(block.config)) for block in blocks))
    pair = paddle.jit.to_static(pair, input_spec=specs(2), full_graph=True)
    pair.eval()
    assert not any(floats(out).any() for out in pair(*map(tensor, inputs)))
    assert pair.set_state_dict(Pair(*blocks).state_dict()) == ([], [])
    for out, rows in zip(pair(*map(tensor, inputs)), expected, strict=True):
        assert_close(out, rows, "float32")


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_traced_block_takes_a_partial_load_and_survives_a_refused_one(cpu):
    block, x, expected = load(QWEN, 0)
    block = traced(block, x)
    key = "experts.up_proj.weight_scale_2"
    block.set_state_dict({key: 2 * arrays(block)[key]})
    assert_close(block(tensor(x)), 2 * expected, "float32")
    state, before = arrays(load(QWEN, 1)[0]), arrays(block)
    state["experts.down_proj.weight_scale"][0, 0, 0] = 0x7F
    with pytest.raises(ValueError, match="down has a NaN"):
        block.set_state_dict(state)
    assert_close(block(tensor(x)), 2 * expected, "float32")
    np.testing.assert_equal(arrays(block), before)


def test_a_traced_block_keeps_its_state_through_a_cast_and_a_move(cpu):
    block, x, expected = load(DEEPSEEK, 1)
    before = arrays(block)
    block = traced(block, x)
    paddle.nn.LayerList([block]).to(device="cpu", dtype="float16")
    assert_close(block(tensor(x)), expected, "float32")
    np.testing.assert_equal(arrays(block), before)
    # The move must not have cut the program off from the layer.
    key = "experts.down_proj.weight_scale_2"
    block.set_state_dict({**before, key: 2 * before[key]})
    assert_close(block(tensor(x)), 2 * expected, "float32")


def test_a_copy_of_a_traced_block_has_weights_of_its_own(cpu, tmp_path):
    (block, x, first), (other, _, second) = load(QWEN, 0), load(QWEN, 1)
    block = traced(block, x)
    twin = copy.deepcopy(block)
    assert_close(twin(tensor(x)), first, "float32")
    twin.set_state_dict(other.state_dict())
    paddle.jit.save(Pair(block, twin), str(tmp_path / "model"), input_spec=specs(2))
    saved = paddle.jit.load(str(tmp_path / "model"))(tensor(x), tensor(x))
    for outputs in (saved, (block(tensor(x)), twin(tensor(x)))):
        assert_close(outputs[0], first, "float32")
        assert_close(outputs[1], second, "float32")
