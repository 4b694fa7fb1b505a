"""Loading into a layer piece by piece, and loading into one that is in use."""

import copy
import inspect
import itertools
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, expected_of
from tensors import W4A4_TOLERANCE, assert_close, captured, floats, nvfp4, rounded, tensor

from paddle_moe_ops import _native
from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

pytestmark = pytest.mark.filterwarnings("ignore:Skip loading")

DEEPSEEK, FLOAT_EXPERTS = "deepseek_v3_modelopt", "glm4_moe_modelopt_float_experts"
# Between them they have every kind of entry.
BLOCKS = [
    (DEEPSEEK, "w4a16"),
    ("gpt_oss_modelopt", "w4a16"),
    ("qwen3_5_moe_modelopt", "w4a16"),
    (FLOAT_EXPERTS, "w4a16"),
    ("nemotron_h_modelopt_latent", "w4a16"),
    ("qwen3_moe_ct", "w4a4"),  # its input scales differ among experts, unlike a new layer's
]


class Case:
    """A checkpoint's block, and transformers' result."""

    def __init__(self, name, precision="w4a16"):
        layer, expected = expected_of(name)
        self.block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, precision=precision)
        self.state, self.x = arrays(self.block), tensor(expected["x"], "bfloat16")
        self.expected = expected["out_w4a4" if precision == "w4a4" else "out"]
        self.tolerance = W4A4_TOLERANCE if precision == "w4a4" else None

    def blank(self):
        return NVFP4MoE(**asdict(self.block.config), precision=self.block.precision)

    def other_state(self):
        """Of the same shapes and types. Every entry differs, and all input scales are alike."""

        def changed(key, array):
            if key.endswith("input_scale"):
                return np.ones_like(array)
            return array / 2 if array.dtype == np.float32 else np.roll(array, 3, -1)

        return {key: np.asarray(changed(key, array)) for key, array in self.state.items()}

    def check(self, out):
        assert_close(out, self.expected, "bfloat16", tolerance=self.tolerance)


def arrays(layer):
    return {name: value.numpy() for name, value in layer.state_dict().items()}


def addresses(layer):
    return [t.data_ptr() for t in layer._store.tensors()]


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize(("name", "precision"), BLOCKS)
def test_entries_come_in_any_order(device, name, precision, in_use):
    case = Case(name, precision)
    keys = list(case.state)
    for order in (keys, keys[::-1], np.random.default_rng(0).permutation(keys).tolist()):
        block = case.blank()
        if in_use:
            assert not floats(block(case.x)).any()
        for key in order:
            block.set_state_dict({key: case.state[key]})
        case.check(block(case.x))


@pytest.mark.parametrize(("name", "precision"), BLOCKS)
def test_a_load_moves_nothing(device, name, precision):
    case = Case(name, precision)
    block, other = case.block, case.other_state()
    block(case.x)
    before = addresses(block)
    for state in (other, case.state):
        assert block.set_state_dict(state) == ([], [])
        np.testing.assert_equal(arrays(block), state)
    block.to(device=device)
    assert addresses(block) == before
    case.check(block(case.x))


@pytest.mark.parametrize(("name", "precision"), BLOCKS)
def test_a_captured_graph_follows_a_load(gpu, name, precision):
    case = Case(name, precision)
    block = case.blank()
    block.set_state_dict(case.other_state())
    with captured(lambda: block(case.x)) as replay:
        paddle.nn.LayerList([block]).set_state_dict({f"0.{k}": v for k, v in case.state.items()})
        case.check(replay())


def test_a_captured_graph_follows_a_partial_load_and_survives_a_refused_one(gpu):
    case, key = Case(DEEPSEEK), "experts.down_proj.weight_scale_2"
    with captured(lambda: case.block(case.x)) as replay:
        case.block.set_state_dict({key: 2 * case.state[key]})
        assert_close(replay(), 2 * case.expected, "bfloat16")
        with pytest.raises(ValueError, match="must be finite"):
            case.block.set_state_dict(case.other_state() | {key: np.nan * case.state[key]})
        assert_close(replay(), 2 * case.expected, "bfloat16")


@pytest.mark.parametrize("key", ["input_scale", "weight_scale_2"])
def test_either_scale_of_a_w4a4_linear_changes_alone(device, key):
    rng = np.random.default_rng(0)
    weight, x = reference.random_weight(rng, 48, 64), rounded(rng.normal(size=(5, 64)), "bfloat16")
    state = dict(zip(("weight", "weight_scale", "weight_scale_2"), weight, strict=True))
    state["input_scale"] = np.array(0.002, "f")
    layer = NVFP4Linear(64, 48, bias=False, precision="w4a4")
    layer.set_state_dict(state | {key: np.asarray(state[key] * np.float32(3))})
    layer.set_state_dict({key: state[key]})
    expected = reference.round_activations(x, state["input_scale"]) @ weight.decode().T
    assert_close(layer(tensor(x, "bfloat16")), expected, "bfloat16")


@pytest.mark.parametrize("loaded", ["nothing", "half", "all"])
def test_a_refusal_of_the_last_entry_undoes_the_others(device, loaded):
    case = Case(DEEPSEEK)
    block, keys = case.blank(), list(case.state)
    first = {"nothing": [], "half": keys[::2], "all": keys}[loaded]
    block.set_state_dict({key: case.state[key] for key in first})
    before = arrays(block)
    with pytest.raises(ValueError, match=f"{keys[-1]} must be finite"):
        block.set_state_dict(case.other_state() | {keys[-1]: np.inf * case.state[keys[-1]]})
    np.testing.assert_equal(arrays(block), before)
    assert [key for key in keys if not block._store.is_missing(key)] == first
    block.set_state_dict({key: case.state[key] for key in keys if key not in first})
    case.check(block(case.x))


class NearlyLoaded:
    """Experts that lack only a global scale of 1, so that their first call has to pack them."""

    def __init__(self):
        rng = np.random.default_rng(0)
        gate, up, down = reference.random_experts(rng, 4, 64, 48)
        self.weights = gate, up, down._replace(global_scale=np.ones(4, "f"))
        self.layer = NVFP4Experts(64, 48, 4)
        for role, weight in zip(("gate", "up", "down"), self.weights, strict=True):
            for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True):
                if (role, suffix) != ("down", "_scale_2"):
                    self.layer.set_state_dict({f"{role}_proj.weight{suffix}": array})
        self.x = rounded(rng.normal(size=(5, 64)), "bfloat16")
        self.routing = reference.random_routing(rng, 5, 4, 2)

    def check(self, layer=None):
        out = (layer or self.layer)(tensor(self.x, "bfloat16"), *map(tensor, self.routing))
        assert_close(out, reference.moe(self.x, self.weights, *self.routing), "bfloat16")


def before_packing(monkeypatch, action):
    def call(op, *args, original=_native.call, **kwargs):
        if op == "pack_v2":
            action()
        return original(op, *args, **kwargs)

    monkeypatch.setattr(_native, "call", call)


def test_threads_that_share_the_first_call(cpu, monkeypatch):
    case, packing, late_call_ended = NearlyLoaded(), threading.Event(), threading.Event()

    def let_the_other_thread_in():
        if not packing.is_set():
            packing.set()
            late_call_ended.wait(
                0.5
            )  # it times out if that thread waits for this one, as it should

    def late():
        assert packing.wait(60)
        try:
            case.check()
        finally:
            late_call_ended.set()

    before_packing(monkeypatch, let_the_other_thread_in)
    with ThreadPoolExecutor(4) as pool:
        for call in [pool.submit(work) for work in (late, late, late, case.check)]:
            call.result()
    case.check()


def interrupt_at(count):
    calls = iter(range(count, -1, -1))

    def interrupt():
        if next(calls, None) == 0:
            raise KeyboardInterrupt

    return interrupt


@pytest.mark.parametrize("packs", [0, 1])
def test_ctrl_c_during_the_first_call(cpu, monkeypatch, packs):
    case = NearlyLoaded()
    before_packing(monkeypatch, interrupt_at(packs))
    with pytest.raises(KeyboardInterrupt):
        case.check()
    case.check()


def loaded_entry_by_entry(case):
    block = case.blank()
    for key in reversed(case.state):
        block.set_state_dict({key: case.state[key]})
    return block


def test_four_threads_call_a_layer_that_was_loaded_entry_by_entry(cpu, monkeypatch):
    case, together = Case(DEEPSEEK), threading.Barrier(4)
    block = loaded_entry_by_entry(case)

    def call(_):
        together.wait(60)
        return block(case.x)

    before_packing(monkeypatch, lambda: time.sleep(0.05))  # which lets the other threads run
    with ThreadPoolExecutor(4) as pool:
        for out in [*pool.map(call, range(4)), block(case.x)]:
            case.check(out)


def is_interrupted(work, call):
    """Runs `work` with a Ctrl-C as the package begins or ends that call, if it makes so many."""
    interrupt, before = interrupt_at(call), sys.getprofile()

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("paddle_moe_ops")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # its cleanup would swallow it
        if is_ours and event in ("call", "return") and not is_generator:
            interrupt()

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(before)
    return False


def test_ctrl_c_anywhere_in_the_first_call(cpu):
    for call in itertools.count(step=3):
        case = NearlyLoaded()
        if not is_interrupted(case.check, call):
            break
        case.check()
    assert call > 100


def test_ctrl_c_during_a_load(cpu, monkeypatch):
    case = Case(DEEPSEEK)
    before_packing(monkeypatch, interrupt_at(3))
    with pytest.raises(KeyboardInterrupt):
        case.block.set_state_dict(case.other_state())
    np.testing.assert_equal(arrays(case.block), case.state)


def test_loading_a_layer_through_its_parent_costs_the_same_however_many_there_are(cpu, monkeypatch):
    case, work = Case("gpt_oss_modelopt"), Counter()

    def counted(function):
        def call(first, *args, **kwargs):
            work[first if isinstance(first, str) else "upload"] += 1
            return function(first, *args, **kwargs)

        return call

    monkeypatch.setattr(_native, "call", counted(_native.call))
    monkeypatch.setattr(paddle, "to_tensor", counted(paddle.to_tensor))

    def work_to_load_twice(layers):
        model = paddle.nn.LayerList([case.blank() for _ in range(layers)])
        work.clear()
        for state in (case.other_state(), case.state):
            for index in range(layers):
                model.set_state_dict({f"{index}.{key}": array for key, array in state.items()})
        total = dict(work)
        for block in model:
            case.check(block(case.x))
        return total

    few, many = work_to_load_twice(4), work_to_load_twice(32)
    assert few.keys() >= {"pack_v2", "unpack_v2", "upload"}
    assert many == {kind: 8 * count for kind, count in few.items()}


def test_a_state_dict_without_hooks_has_the_values(cpu):
    """A parent asks its children for it just as it does when it loads."""
    case = Case(DEEPSEEK)
    state = paddle.nn.LayerList([case.block]).state_dict(use_hook=False)
    block = case.blank()
    block.set_state_dict({key.removeprefix("0."): value.numpy() for key, value in state.items()})
    case.check(block(case.x))


@pytest.mark.filterwarnings("ignore:.*cannot hold the new values")
@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "held"),
    [
        (["float16"] * 3, "float16"),
        (["float32"] * 3, "float32"),
        (["float16", "bfloat16", "float16"], "float32"),
    ],
)
def test_unquantized_experts_take_the_type_that_holds_their_values(device, dtypes, held, in_use):
    case, rng = Case(FLOAT_EXPERTS), np.random.default_rng(0)
    if in_use:
        case.block(case.x)
    keys = [f"experts.{role}_proj.weight" for role in ("gate", "up", "down")]
    values = [rng.normal(scale=0.1, size=case.state[key].shape) for key in keys]
    values[1].flat[0] = 1e-9  # which bfloat16 holds, and float16 does not
    state = dict(zip(keys, map(tensor, values, dtypes), strict=True))
    for block in (case.block, case.blank()):
        block.set_state_dict(state)
        loaded = block.state_dict()
        assert {loaded[key].dtype for key in keys} == {getattr(paddle, held)}
        np.testing.assert_equal([floats(loaded[k]) for k in keys], [*map(floats, state.values())])


def test_a_layer_in_use_keeps_its_float_type_where_that_is_exact(device):
    case = Case(DEEPSEEK)
    block = case.blank()
    block(case.x)
    before = addresses(block)
    weight = rounded(
        np.random.default_rng(0).normal(size=case.state["gate.weight"].shape), "bfloat16"
    )
    block.set_state_dict({"gate.weight": weight})
    assert addresses(block) == before
    np.testing.assert_array_equal(floats(block.state_dict()["gate.weight"]), weight)


def test_a_load_that_has_to_move_a_weight_warns(gpu):
    block = NVFP4MoE(32, 16, 4, 2)
    block(tensor(np.ones((1, 32)), "bfloat16"))
    with pytest.warns(RuntimeWarning, match="gate.weight cannot hold the new values"):
        block.set_state_dict({"gate.weight": np.full((4, 32), 0.1, "f")})


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_a_traced_layer_follows_a_change_of_type(cpu):
    case = Case(DEEPSEEK)
    block = paddle.jit.to_static(case.blank(), full_graph=True)
    block(case.x)
    router = floats(tensor(case.state["gate.weight"])) * np.float32(1 + 2**-20)
    block.set_state_dict(case.state | {"gate.weight": router})
    assert block.state_dict()["gate.weight"].dtype == paddle.float32
    case.check(block(case.x))


def test_an_update_reaches_the_layer_its_state_and_its_copies(device):
    """Into a new layer, whose store has seen no entry."""
    case = NearlyLoaded()
    layer = NVFP4Experts(64, 48, 4)
    layer.experts.update_(range(4), *map(nvfp4, case.weights))
    with pytest.raises(ValueError, match="must be finite"):
        bad = np.full(4, np.nan, "f")
        layer.set_state_dict(arrays(NVFP4Experts(64, 48, 4)) | {"down_proj.weight_scale_2": bad})
    reloaded = NVFP4Experts(64, 48, 4)
    reloaded.set_state_dict(layer.state_dict())
    for each in (layer, reloaded, copy.deepcopy(layer)):
        case.check(each)


def test_an_update_outlasts_codes_that_waited_for_their_scales(cpu):
    case = NearlyLoaded()
    layer = NVFP4Experts(64, 48, 4)
    layer.set_state_dict({"up_proj.weight": np.full((4, 48, 32), 0x77, np.uint8)})
    layer.experts.update_([1], *(nvfp4([a[1:2] for a in weight]) for weight in case.weights))
    codes = layer.state_dict()["up_proj.weight"].numpy()
    np.testing.assert_array_equal(codes[1], case.weights[1].codes[1])
    assert (codes[[0, 2, 3]] == 0x77).all()


def test_unquantized_experts_of_a_block_take_an_update(device):
    case = Case(FLOAT_EXPERTS)
    stacks = [case.state[f"experts.{role}_proj.weight"] for role in ("gate", "up", "down")]
    case.block.set_state_dict({"experts.up_proj.weight": np.zeros_like(stacks[1])})
    case.block.experts.update_(range(len(stacks[0])), *map(tensor, stacks))
    case.check(case.block(case.x))
