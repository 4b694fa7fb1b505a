"""What Paddle's registry, and a saved program, say of our operators."""

import re

import paddle
from paddle.base.proto import framework_pb2

ATTRIBUTES_OF_EVERY_OPERATOR = ("op_", "with_quant_attr")


def operators_in(program):
    """`program` is the path that `paddle.jit.save` was given."""
    text = program.with_suffix(".json").read_text()
    return set(re.findall(r'"\d+\.(moe_ops_\w+?)_?"', text))  # one that works in place ends in _


def signature_of_operator(name):
    """Such as `name(x, bias@OPTIONAL; top_k: LONG) -> out`."""
    protos = map(framework_pb2.OpProto.FromString, paddle.base.core.get_all_op_protos())
    (proto,) = (proto for proto in protos if proto.type == name)
    inputs, outputs = (", ".join(v.name for v in side) for side in (proto.inputs, proto.outputs))
    attributes = ", ".join(
        f"{attribute.name}: {framework_pb2.AttrType.Name(attribute.type)}"
        for attribute in proto.attrs
        if not attribute.name.startswith(ATTRIBUTES_OF_EVERY_OPERATOR)
    )
    return f"{name}({inputs}; {attributes}) -> {outputs}"
