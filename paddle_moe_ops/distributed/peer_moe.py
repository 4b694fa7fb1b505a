"""One rank's share of an expert-parallel call over peer memory. It never waits for the device."""

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.distributed.dispatcher import Experts
from paddle_moe_ops.distributed.peer_memory import PeerMemory
from paddle_moe_ops.functional._inplace import clone
from paddle_moe_ops.functional.unquantized import FloatExperts


def peer_moe(
    memory: PeerMemory,
    x: Tensor,
    experts: Experts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    layer: int,
    num_experts: int,
    capacity: int,
    decode: bool,
    precision: str = "w4a16",
    shared_weights: Tensor | None = None,
    weigh_inputs: bool = False,
    batch_invariant: bool = False,
) -> list[Tensor]:
    """Returns the result alone. A `capacity` of 0 only checks the arguments, and returns nothing.

    csrc/ops/peer_moe.h describes what the ranks must agree on.
    """
    flags = decode, bool(weigh_inputs), bool(batch_invariant)
    terms = _native.PeerCall(memory.native, layer, num_experts, capacity, *flags)
    tensors = [_dense("x", x), _dense("topk_ids", topk_ids), _dense("topk_weights", topk_weights)]
    tensors.append(None if shared_weights is None else _dense("shared_weights", shared_weights))
    if isinstance(experts, FloatExperts):
        floats = *experts.weights, *experts.biases, experts.activation, experts.limit or 0.0
        return _native.call("peer_float_moe", {}, terms, *tensors, *floats)
    return _native.call("peer_moe", {}, terms, *tensors, *experts._operands(precision))


def _dense(name: str, tensor: Tensor) -> Tensor:
    _native.require_tensor(name, tensor)
    return tensor if tensor.is_contiguous() else clone(tensor)
