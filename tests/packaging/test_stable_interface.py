"""A program that was written against release 0.1.0's names, signatures and commands still works."""

import importlib
import inspect
import os
import subprocess
import sys
from inspect import Parameter

import ml_dtypes
import numpy as np
import pytest
import reference_quantizer
from files import CHECKPOINTS
from tensors import DATA, cast

from paddle_moe_ops import nn
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError

INTERFACE = (DATA / "stable/interface.txt").read_text().splitlines()
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_in(text):
    return inspect.signature(eval(f"lambda {text}: None")).parameters


def breaks(old, new):
    """The ways in which a call that fits the parameters `old` fails with `new`, or changes."""
    places = [p.name for p in new.values() if p.kind in POSITIONAL]
    for place, before in enumerate(old.values()):
        after = new.get(before.name)
        if before.kind in VARIADIC:
            if all(p.kind != before.kind for p in new.values()):
                yield f"{before} is gone"
        elif after is None or after.kind not in BY_NAME:
            yield f"{before.name} cannot be given by name"
        elif before.kind in POSITIONAL and places[place : place + 1] != [before.name]:
            yield f"{before.name} is no longer in place {place}"
        elif before.default is not Parameter.empty and after.default != before.default:
            yield f"{before.name} no longer defaults to {before.default!r}"
    for after in new.values():
        if after.name not in old and after.kind not in VARIADIC and after.default is after.empty:
            yield f"{after.name} is new, and required"


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("x, y=1, *, z=2, **options", []),
        ("x, y=1, more=0, *, other=0, z=2, **rest", []),
        ("x=0, y=1, z=2, **options", []),
        ("source, y=1, *, z=2, **options", ["x cannot be given by name", "source is new"]),
        ("x, /, y=1, *, z=2, **options", ["x cannot be given by name"]),
        ("x, more=0, y=1, *, z=2, **options", ["y is no longer in place 1"]),
        ("x, *, y=1, z=2, **options", ["y is no longer in place 1"]),
        ("x, y, *, z=3, **options", ["y no longer defaults to 1", "z no longer defaults to 2"]),
        ("x, y=1, *, z=2, more, **options", ["more is new"]),
        ("x, y=1, *, z=2", ["**options is gone"]),
    ],
)
def test_what_counts_as_a_break(new, expected):
    found = breaks(parameters_in("x, y=1, *, z=2, **options"), parameters_in(new))
    assert [text.partition(",")[0] for text in found] == expected


@pytest.mark.parametrize("line", INTERFACE, ids=lambda line: line.partition("(")[0])
def test_a_public_name(line):
    path, is_function, parameters = line.removesuffix(")").partition("(")
    package, name, *member = path.split(".")
    module = importlib.import_module(f"paddle_moe_ops.{package}")
    assert name in module.__all__
    value = getattr(module, name)
    if member:
        declared = any(member[0] in inspect.get_annotations(owner) for owner in value.__mro__)
        if declared and not is_function:
            return  # an attribute of its instances
        value = getattr(value, member[0])
        assert inspect.ismethod(value) == parameters.startswith("cls")
        assert callable(value) == bool(is_function)
    if is_function:
        now = inspect.signature(getattr(value, "__func__", value)).parameters
        assert list(breaks(parameters_in(parameters), now)) == []


def test_attributes_that_only_instances_have(cpu):
    linear, experts = nn.NVFP4Linear(32, 16), nn.NVFP4Experts(32, 16, 3, precision="w4a4")
    assert (linear.in_features, linear.out_features, linear.precision) == (32, 16, "w4a16")
    assert (experts.hidden_size, experts.intermediate_size, experts.num_experts) == (32, 16, 3)
    assert experts.precision == "w4a4"
    checkpoint = Checkpoint(CHECKPOINTS / "mixtral_modelopt")
    assert (checkpoint.config["model_type"], checkpoint.is_quantized) == ("mixtral", True)
    assert issubclass(CheckpointError, ValueError)


@pytest.mark.parametrize("spelling", [np.uint16, ml_dtypes.bfloat16])
def test_bfloat16_arrays_come_in_either_spelling_and_leave_as_paddles(cpu, spelling):
    values = cast(np.random.default_rng(0).standard_normal((32, 16)), "bfloat16")
    array = values.view(spelling)
    state = nn.NVFP4Linear.from_float(array).state_dict()
    expected = reference_quantizer.quantize(values.astype("f").T)
    np.testing.assert_array_equal(state["weight"].numpy(), expected.codes)
    linear = nn.NVFP4Linear(32, 16)
    assert linear.set_state_dict(state | {"bias": array[0]}) == ([], [])
    entry = linear.state_dict()["bias"]
    np.testing.assert_array_equal(entry.numpy(), values[0].view(np.uint16), strict=True)
    entry.set_value(array[1])
    for bias in (entry, linear.state_dict()["bias"]):
        np.testing.assert_array_equal(bias.numpy(), values[1].view(np.uint16), strict=True)


def test_the_commands_and_their_flags(tmp_path):
    def status_of(*arguments):
        command = [sys.executable, "-m", "paddle_moe_ops", *arguments]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run(command, env=environment, timeout=600).returncode

    assert status_of("build") == 0
    assert status_of("doctor") in (0, 1)  # by the machine. A usage error is 2
    assert status_of("quantize", CHECKPOINTS / "mixtral_bf16", tmp_path, "--device", "cpu") == 0
    assert status_of("inspect", tmp_path) == 0
    assert status_of("inspect", tmp_path / "absent") == 1
