"""Expert parallelism through FastDeploy's runners, which drive DeepEP."""

import importlib
import sys
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy.settings import setting

_MOE = "fastdeploy.model_executor.layers.moe"
# DeepEP's decode kernels are compiled for a list of widths, all multiples of 128. gpt-oss has 2880.
_WIDTH_UNIT, _COMPILED_WIDTHS = 128, (4096, 5120, 7168, 8192)


def _payload_width(hidden: int) -> int:
    """Of a row in decode: `hidden`, unless no build of DeepEP could take that."""
    if hidden % _WIDTH_UNIT == 0:
        return hidden
    return next((width for width in _COMPILED_WIDTHS if width > hidden), hidden)


class _Widened:
    """A layer as DeepEP's buffers must see it."""

    def __init__(self, layer: Any) -> None:
        self._layer, self.hidden_size = layer, _payload_width(layer.hidden_size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def create_runners(layer: Any) -> tuple[Any, Any]:
    """The runners for prefill and decode. A worker that serves one phase lacks the other."""
    if "fastdeploy" not in sys.modules:
        raise ValueError("outside FastDeploy, an expert-parallel layer needs an ep_group")
    base = importlib.import_module(f"{_MOE}.fused_moe_backend_base").MoEMethodBase
    # `init_ep` makes the runners, but it is a method of an abstract class.
    unused = dict.fromkeys(base.__abstractmethods__)
    method = type("Runners", (base,), unused)(None)
    method.init_ep(_Widened(layer))
    return method.ep_prefill_runner, method.ep_decoder_runner


def begin_layer(runner: Any, layer: Any) -> None:
    """Where both phases share DeepEP's buffer, each step starts by clearing it."""
    if setting(layer, "scheduler_config.splitwise_role") != "mixed":
        return
    if layer.layer_idx == setting(layer, "model_config.moe_layer_start_index"):
        runner.clean_low_latency_buffer()


def prefill(
    runner: Any,
    x: Tensor,
    experts: F.PackedExperts,
    ids: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    # The cast must precede the event, since DeepEP's stream waits only for work before it.
    ids = ids.astype("int64")
    # Under two-batch overlap, yield before a dispatch or combine that blocks the host. With fixed
    # sizes they do not block, so yield after them: the other batch then runs while rows travel.
    blocks = not getattr(runner, "num_worst_tokens", 0)
    ready = _event()
    _yield_to_other_batch(blocks)
    rows, local_ids, row_weights, _, handle, done = runner.dispatch(
        x, ids, weights, expert_alignment=1, previous_event=ready
    )
    _yield_to_other_batch(not blocks)
    _wait(runner, done)

    sums = F.fused_moe(rows, experts, local_ids, row_weights, **options)

    ready = _event()
    _yield_to_other_batch(blocks)
    out, done = runner.combine(sums, handle, row_weights, ready)
    _yield_to_other_batch(not blocks)
    _wait(runner, done)
    return out


def decode(
    runner: Any,
    x: Tensor,
    experts: F.PackedExperts,
    ids: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    ids, hidden = ids.astype("int64"), x.shape[-1]
    width = _payload_width(hidden)
    rows, counts, handle = runner.dispatch(_resized(x, width), ids, weights, use_fp8=False)
    rows = _resized(rows, hidden)
    products = F.fused_moe_masked(rows, experts, counts, **options)
    return _resized(runner.combine(_resized(products, width), ids, weights, handle), hidden)


def _resized(rows: Tensor, width: int) -> Tensor:
    """Cut, or padded with zeros, along the last axis."""
    *axes, given = rows.shape
    if given == width:
        return rows
    if 0 in axes:
        return paddle.empty([*axes, width], rows.dtype)
    if given > width:
        return rows[..., :width].contiguous()
    return paddle.concat([rows, paddle.zeros([*axes, width - given], rows.dtype)], axis=-1)


def _event() -> Any:
    """Marks the work so far on the current stream, in whichever DeepEP FastDeploy chose."""
    runners = sys.modules.get(f"{_MOE}.ep")
    return runners and runners.deep_ep.Buffer.capture()


def _wait(runner: Any, event: Any) -> None:
    if runner.ep_engine.async_finish:
        event.current_stream_wait()


def _yield_to_other_batch(now: bool) -> None:
    """Two-batch overlap's threads take turns, and hang if one never yields."""
    if now and (overlap := sys.modules.get("fastdeploy.worker.tbo")):
        overlap.let_another_thread_run()
