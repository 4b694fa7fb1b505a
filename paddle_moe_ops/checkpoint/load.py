"""A block's experts as the stacks that `pack_experts` takes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paddle_moe_ops.checkpoint import codec
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.matrices import BLOCK_SIZE, Matrices, Stored
from paddle_moe_ops.checkpoint.reader import MoEReader

_MAX_READERS = 8  # page faults wait for the disk one at a time, so each thread is one request


def require_runnable(reader: MoEReader) -> None:
    """Refuse, by name, a block that the kernels cannot compute exactly as it is stored."""
    family, activation = reader.family, reader.config.activation
    lacks = {
        f"the activation {activation}": activation != "silu",
        "biases": family.expert_biases or family.router_bias,
        "a gate on the shared expert": family.shared and family.shared.gate,
        "routing weights on the experts' input": family.weighs_input,
    }
    if needed := [feature for feature, is_needed in lacks.items() if is_needed]:
        raise CheckpointError(
            f"{reader.checkpoint.architecture.model_type} needs {' and '.join(needed)}, "
            "which the kernels do not have"
        )
    if reader.checkpoint.is_quantized:
        for weight in (weight for role in family.projections for weight in reader.weights(role)):
            if not isinstance(weight.values, Matrices):
                raise CheckpointError(
                    f"{weight.name} was left unquantized on purpose, and the kernels have no "
                    "16-bit experts"
                )


def load_stack(reader: MoEReader, role: Role, share: range | None = None) -> Matrices:
    """One projection of the routed experts, then of the shared ones. Floats are quantized.

    A shared MLP that is n times as wide as an expert is the sum of n experts, the last of them
    padded with zeros. `share` keeps only those of each expert's intermediate channels.
    """
    c = reader.config
    share = share or range(c.intermediate_size)
    weights = reader.weights(role)
    count = c.num_experts + c.num_shared_experts
    n, k = (c.hidden_size, len(share)) if role == "down" else (len(share), c.hidden_size)
    stack = Matrices(
        np.zeros((count, n, k // 2), np.uint8),
        np.zeros((count, n, k // BLOCK_SIZE), np.uint8),
        np.empty(count, np.float32),
    )

    def place(whole: Matrices, expert: int, offset: int) -> None:
        begin, end = offset + share.start, offset + share.stop
        part = whole.columns(begin, end) if role == "down" else whole.rows(np.s_[begin:end])
        for to, source in zip(stack[:2], part[:2], strict=True):
            to[expert, : source.shape[0], : source.shape[1]] = source
        stack.global_scale[expert] = part.global_scale

    with ThreadPoolExecutor(min(_MAX_READERS, 2 * len(os.sched_getaffinity(0)))) as pool:
        copies = []
        for first, whole in enumerate(map(_quantized, weights)):
            for i in range(1 if first < c.num_experts else c.num_shared_experts):
                copies.append(pool.submit(place, whole, first + i, i * c.intermediate_size))
        for copy in copies:
            copy.result()
    return stack


def _quantized(weight: Stored) -> Matrices:
    if isinstance(weight.values, Matrices):
        return weight.values
    return codec.encode(weight.values, codec.global_scale_for(weight))
