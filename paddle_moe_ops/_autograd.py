"""Makes `backward` raise at an operator that has no gradient. Paddle would drop its share."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import paddle
from paddle import Tensor


class NoGradient(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Joins results that were computed already to the history of their inputs."""

    @staticmethod
    def forward(context: Any, operator: str, results: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.operator = operator
        return tuple(results())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        operator = context.operator.removesuffix("_v2")
        raise NotImplementedError(
            f"paddle_moe_ops has no gradient for {operator}, which is for inference. To "
            "train around it, call it under paddle.no_grad(), or detach its inputs"
        )


def is_recording() -> bool:
    """Not in a static graph, where Paddle itself refuses an operator that has no gradient."""
    return bool(paddle.is_grad_enabled() and paddle.in_dynamic_mode())


def wants_gradient(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not tensor.stop_gradient and is_recording()


def refuse_gradient(operator: str, results: Sequence[Tensor], inputs: Iterable[object]) -> None:
    """If any of `inputs` wants a gradient, `backward` through `results` will raise.

    This replaces the history of a result, unless it is among the inputs too.
    """
    wanting = [tensor for tensor in inputs if wants_gradient(tensor)]
    if wanting and (filled := [result for result in results if 0 not in result.shape]):
        # Behind a function, since PyLayer takes a list of tensors for more inputs.
        NoGradient.apply(operator, lambda: filled, *wanting)


def backward_must_raise(tensor: Tensor) -> bool:
    """Whether all of the history of `tensor` leads back to operators that have no gradient."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None:
            return False
        name = node.name().removesuffix("_backward")  # which Paddle 2.6 adds
        if node not in seen and not name.endswith(NoGradient.__name__):
            seen.add(node)
            waiting += [earlier for earlier in node.next_functions if earlier] or [None]
    return True
