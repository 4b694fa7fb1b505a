"""How a layer routes: as its checkpoint says, since FastDeploy passes over some of the settings."""

from typing import Any, NamedTuple

from paddle_moe_ops._integrations.fastdeploy.names import title_of
from paddle_moe_ops._integrations.fastdeploy.settings import setting
from paddle_moe_ops.checkpoint.config import architecture_of, language_model
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.checkpoint.folder import Folder


class Routing(NamedTuple):
    """Keywords of `moe_route`."""

    scoring: str = "softmax"
    n_group: int = 1
    topk_group: int = 1
    renormalize: bool = True
    routed_scaling_factor: float = 1.0


def of_layer(layer: Any) -> Routing:
    """FastDeploy's. It normalizes a softmax whatever `renormalize` is, and never scales it."""
    if getattr(layer, "topk_method", "") != "noaux_tc":
        return Routing()
    groups = max(layer.n_group, 1), max(layer.topk_group, 1)
    return Routing("sigmoid", *groups, layer.renormalize, layer.routed_scaling_factor)


def of_checkpoint(layer: Any) -> Routing | None:
    """None outside FastDeploy. Refuses the settings that `NVFP4MoE.from_pretrained` refuses."""
    folder = setting(layer, "model_config.model")
    if not folder:
        return None
    config = language_model(Folder(folder).read_json("config.json"))
    if str(config.get("model_type")).lower().removesuffix("_text") not in FAMILIES:
        # Of a family that only FastDeploy knows, this is the one setting whose meaning is certain.
        routing = of_layer(layer)
        normalizes = config.get("norm_topk_prob")
        return routing if normalizes is None else routing._replace(renormalize=bool(normalizes))
    moe = architecture_of(config).moe
    if moe.activation != "silu" and getattr(layer, "activation", "swiglu") == "swiglu":
        # The experts could follow, but not the shared and dense MLPs, which are FastDeploy's.
        found = f"hidden_act {moe.activation!r}" if moe.limit is None else "a swiglu_limit"
        raise CheckpointError(f"config.json has {found}, but FastDeploy runs plain SwiGLU")
    return Routing(*(getattr(moe, field) for field in Routing._fields))


def require_fastdeploys(layer: Any) -> None:
    """For experts that are left to one of FastDeploy's own methods."""
    wanted = of_checkpoint(layer)
    if wanted is not None and wanted != (actual := of_layer(layer)):
        raise CheckpointError(
            f"{title_of(layer)} is not NVFP4, so FastDeploy would run it with {actual}, "
            f"but config.json asks for {wanted}"
        )
