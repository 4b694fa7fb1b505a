"""Checks a changed copy of one of the checkpoints in tests/data."""

from files import expected_of
from tensors import assert_close, tensor

from paddle_moe_ops.nn import NVFP4MoE


def assert_loads(folder, name, layer=None):
    """It gives transformers' result for the checkpoint `name`."""
    own, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(folder, own if layer is None else layer)
    assert_close(
        block(tensor(expected["x"])), expected.get("out_nvfp4", expected["out"]), "float32"
    )
