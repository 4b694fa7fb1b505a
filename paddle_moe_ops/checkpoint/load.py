"""A block's experts as the stacks that `pack_experts` takes."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from paddle_moe_ops.checkpoint import codec
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.matrices import BLOCK_SIZE, Matrices, Stored
from paddle_moe_ops.checkpoint.reader import MoEReader

_READERS = 8  # a thread that faults waits for the disk, so each is one request in flight


def require_runnable(reader: MoEReader) -> None:
    """Refuse, by name, a block that the kernels cannot compute exactly as it is stored."""
    family, activation = reader.family, reader.config.activation
    lacks = {
        f"the activation {activation!r}": activation != "silu",
        "biases": family.expert_biases or family.router_bias,
        "a gate on the shared expert": family.shared and family.shared.gate,
        "routing weights on the experts' input": family.weighs_input,
    }
    if needed := [feature for feature, is_needed in lacks.items() if is_needed]:
        raise CheckpointError(
            f"{reader.checkpoint.architecture.model_type} needs {' and '.join(needed)}, "
            "which the kernels do not have"
        )
    if reader.checkpoint.is_quantized and (name := reader.first_float_weight()):
        raise CheckpointError(
            f"{name} was left unquantized on purpose, and the kernels have no 16-bit experts"
        )


def stack_of(
    role: Role, routed: Sequence[Stored], shared: Stored | None = None, share: range | None = None
) -> Matrices:
    """One projection of the routed experts, then of the shared ones.

    Floats are quantized, each matrix with its own global scale. A shared MLP that is n times as
    wide as an expert is the sum of n experts, the last of them padded with zeros. `share` keeps
    only those of each expert's intermediate channels.
    """
    axis = int(role == "down")  # of the intermediate channels
    width, hidden = routed[0].shape[axis], routed[0].shape[1 - axis]
    channels = share or range(width)
    weights = [*routed, shared] if shared else routed
    count = sum(-(-weight.shape[axis] // width) for weight in weights)
    n, k = (hidden, len(channels)) if axis else (len(channels), hidden)
    stack = Matrices(
        np.zeros((count, n, k // 2), np.uint8),
        np.zeros((count, n, k // BLOCK_SIZE), np.uint8),
        np.empty(count, np.float32),
    )

    def place(whole: Matrices, offset: int, expert: int) -> None:
        begin, end = offset + channels.start, offset + channels.stop
        part = whole.columns(begin, end) if axis else whole.rows(np.s_[begin:end])
        for to, source in zip(stack[:2], part[:2], strict=True):
            to[expert, : source.shape[0], : source.shape[1]] = source
        stack.global_scale[expert] = part.global_scale

    with ThreadPoolExecutor(_READERS) as pool:
        copies: list[Future[None]] = []
        for weight in weights:
            whole = _quantized(weight)
            for offset in range(0, weight.shape[axis], width):
                copies.append(pool.submit(place, whole, offset, len(copies)))
        for copy in copies:
            copy.result()
    return stack


def _quantized(weight: Stored) -> Matrices:
    if isinstance(weight.values, Matrices):
        return weight.values
    return codec.encode(weight.values, codec.global_scale_for(weight))
