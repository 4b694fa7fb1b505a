"""FastDeploy's expert parallelism over peer memory, in place of DeepEP.

The ranks must make the same calls in the same order, and do. They build the same layers, those of a
draft model last. An idle rank runs them all on no tokens. The phase is that of a worker's role, or
in the mixed role agreed at each step, for the draft model too.
"""

from typing import Any

from paddle_moe_ops._integrations.fastdeploy.names import title_of
from paddle_moe_ops._integrations.fastdeploy.settings import EP_TRANSPORT, is_on, setting
from paddle_moe_ops.distributed import ExpertParallel

_CHOICE = f"{EP_TRANSPORT}=peer_memory"


def create_parallel(layer: Any) -> ExpertParallel:
    """For a `FusedMoE`. All ranks call it together."""
    _require_no_conflict(layer)
    group = setting(layer, "parallel_config.ep_group")
    try:
        return ExpertParallel(group, layer.num_experts, transport="peer_memory")
    except ValueError as error:
        raise ValueError(f"{_CHOICE} cannot start: {error}. Unset it to use DeepEP") from error


def decode_capacity(layer: Any) -> int:
    """DeepEP's, or a full batch if that is more: in 2.6 it does not follow `--max-num-seqs`."""
    drafts = 0
    if setting(layer, "speculative_config.method") is not None:
        drafts = setting(layer, "speculative_config.num_speculative_tokens")
    batch = setting(layer, "scheduler_config.max_num_seqs") * (1 + drafts)
    return int(max(setting(layer, "model_config.num_max_dispatch_tokens_per_rank"), batch))


def _require_no_conflict(layer: Any) -> None:
    """These are alike on all ranks, so none is left waiting for one that has raised."""
    conflicts = {
        "USE_TBO=1, whose two batches would take turns in one buffer": is_on("USE_TBO"),
        "cudagraph_only_prefill, since prefill waits for the device": (
            setting(layer, "graph_opt_config.use_cudagraph")
            and setting(layer, "graph_opt_config.cudagraph_only_prefill")
        ),
        "--enable-chunked-moe, under which ranks may call a layer unequally often": (
            setting(layer, "parallel_config.enable_chunked_moe")
        ),
        "redundant_experts_num above 0, since only DeepEP's runners choose among the copies": (
            setting(layer, "eplb_config.redundant_experts_num")
        ),
        f"{layer.num_experts} experts on {layer.ep_size} ranks: FastDeploy drops the remainder": (
            layer.num_experts % layer.ep_size
        ),
    }
    for conflict, applies in conflicts.items():
        if applies:
            raise ValueError(f"{_CHOICE} cannot be used with {conflict}")


def require_one_transport(model: Any, fd_config: Any) -> None:
    """Experts that are not NVFP4 keep DeepEP. In the mixed role they count on the main model's
    first MoE layer to clear its buffer at each step, which a layer over peer memory does not do.
    """
    if fd_config.scheduler_config.splitwise_role != "mixed":
        return
    main = getattr(fd_config.speculative_config, "sharing_model", None)  # if `model` is a draft
    layers = model.sublayers() + ([] if main is None else main.sublayers())
    methods = [(layer, getattr(layer, "quant_method", None)) for layer in layers]
    if not any(getattr(method, "transport", None) == "peer_memory" for _, method in methods):
        return
    for layer, method in methods:
        if getattr(method, "ep_decoder_runner", None) is not None:
            raise ValueError(
                f"{_CHOICE} cannot be used with {title_of(layer)}, which is not NVFP4 and so needs "
                "DeepEP: only a worker whose --splitwise-role is prefill or decode can run both"
            )
