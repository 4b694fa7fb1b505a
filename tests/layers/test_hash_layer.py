"""DeepSeek-V4's hash layers, against transformers' block."""

import copy
import shutil

import numpy as np
import paddle
import pytest
from files import CHECKPOINTS, altered, edit, expected_of
from tensors import DATA, assert_close, captured, floats, overwrite, tensor

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

FOLDER, TABLE = DATA / "hash_layer", "layers.0.ffn.gate.tid2eid"
X, TOKEN_IDS, OUT = (np.load(FOLDER / "expected.npz")[key] for key in ("x", "token_ids", "out"))


def load(folder=FOLDER, **options):
    return NVFP4MoE.from_pretrained(folder, 0, **options)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "model")


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}])
@pytest.mark.parametrize(("dtype", "ids_type"), [("bfloat16", np.int64), ("float16", np.int32)])
def test_equals_transformers(device, dtype, ids_type, options):
    token_ids = tensor(TOKEN_IDS.astype(ids_type))
    assert_close(load(**options)(tensor(X, dtype), token_ids=token_ids), OUT, dtype)


def test_a_replay_reads_new_ids(gpu):
    block, x, token_ids = load(), tensor(X, "bfloat16"), tensor(0 * TOKEN_IDS)
    with captured(lambda: block(x, token_ids=token_ids)) as replay:
        overwrite(token_ids, tensor(TOKEN_IDS))
        assert_close(replay(), OUT, "bfloat16")


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_traced(cpu):
    block = load()

    def run(x, token_ids):
        return block(x, token_ids=token_ids)

    specs = [paddle.static.InputSpec(*s) for s in (([None, 256], "float32"), ([None], "int64"))]
    traced = paddle.jit.to_static(run, input_spec=specs, full_graph=True)
    assert_close(traced(tensor(X[0]), tensor(TOKEN_IDS[0])), OUT[0], "float32")


def test_an_id_out_of_range_visits_the_shared_expert_alone(device, folder):
    with altered(folder) as tensors:
        for name in (name for name in tensors if ".experts." in name and "w2.weight" in name):
            tensors[name] = np.zeros_like(tensors[name])
    x = tensor(X[0, :3], "float16")
    shared = floats(load(folder)(x, token_ids=tensor(TOKEN_IDS[0, :3])))
    vocabulary = load().config.hash_vocab_size
    assert_close(load()(x, token_ids=tensor(np.array([-1, vocabulary, 2**40]))), shared, "float16")


def test_missing_or_misshapen_ids(cpu):
    with pytest.raises(TypeError, match="chooses its experts by token_ids, but got none"):
        load()(tensor(X))
    with pytest.raises(ValueError, match=r"token_ids must have shape \[1, \d+\]"):
        load()(tensor(X), token_ids=tensor(TOKEN_IDS[0]))


def test_other_layers_ignore_the_ids(cpu):
    expected = expected_of("deepseek_v4_mxfp4")[1]
    token_ids = tensor(np.zeros(len(expected["x"]), np.int64))
    out = load(CHECKPOINTS / "deepseek_v4_mxfp4")(tensor(expected["x"]), token_ids=token_ids)
    assert_close(out, expected["out"], "float32")


def test_the_table_is_in_the_state(cpu):
    block = load()
    blank, state = NVFP4MoE(**vars(block.config)), block.state_dict()
    blank.set_state_dict(state)
    for other in (blank, copy.deepcopy(block)):
        assert_close(other(tensor(X), token_ids=tensor(TOKEN_IDS)), OUT, "float32")
    table = state["gate.tid2eid"].numpy().copy()
    table[7, 1] = 6
    with pytest.raises(ValueError, match=r"names expert 6 at \[7, 1\], but there are 6"):
        blank.set_state_dict({**state, "gate.tid2eid": table})


def test_as_published_with_32_bit_entries(cpu, folder, capsys):
    with altered(folder) as tensors:
        tensors[TABLE] = tensors[TABLE].astype(np.int32)
    edit(folder / "config.json", mlp_layer_types=None, num_hash_layers=3)
    assert_close(load(folder)(tensor(X), token_ids=tensor(TOKEN_IDS)), OUT, "float32")
    assert main(["inspect", str(folder)]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table - 1, "tid2eid names expert -1"),
        (lambda table: table + 2**32, r"tid2eid names expert \d{10}"),
        (lambda table: table[:-1], "tid2eid has shape"),
        (lambda table: table.astype("f"), "tid2eid must be I64 or I32"),
    ],
)
def test_a_damaged_table(cpu, folder, change, message):
    with altered(folder) as tensors:
        tensors[TABLE] = change(tensors[TABLE])
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_a_table_that_the_config_denies(cpu, folder):
    edit(folder / "config.json", mlp_layer_types=["moe"])
    with pytest.raises(CheckpointError, match=r"tid2eid, which config\.json does not account for"):
        load(folder)


def test_options_that_a_table_overrules():
    with pytest.raises(ValueError, match="a hash layer takes no correction bias"):
        NVFP4MoE(32, 32, 4, 2, hash_vocab_size=10, correction_bias=True)
    with pytest.raises(ValueError, match="hash_vocab_size must be positive"):
        NVFP4MoE(32, 32, 4, 2, hash_vocab_size=0)
