"""How a layer routes: as its checkpoint says, since FastDeploy passes over some of the settings."""

from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy.names import is_for_images, number_of, title_of
from paddle_moe_ops._integrations.fastdeploy.restatement import restatement_of
from paddle_moe_ops._integrations.fastdeploy.settings import setting
from paddle_moe_ops.checkpoint import CheckpointError, MoEConfig
from paddle_moe_ops.checkpoint.config import architecture_of, language_model
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.registry import find_family


class Routing(NamedTuple):
    """The options of `moe_route`, and the experts of a layer that has fewer than the model."""

    top_k: int
    scoring: str = "softmax"
    n_group: int = 1
    topk_group: int = 1
    renormalize: bool = True
    routed_scaling_factor: float = 1.0
    num_experts: int | None = None

    def choose(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        options = self._asdict()
        if count := options.pop("num_experts"):
            logits, bias = logits[:, :count], bias if bias is None else bias[..., :count]
        return F.moe_route(logits, correction_bias=bias, **options)


def of_layer(layer: Any) -> Routing:
    """FastDeploy's. It normalizes a softmax whatever `renormalize` is, and never scales it."""
    if getattr(layer, "topk_method", "") != "noaux_tc":
        return Routing(layer.top_k)
    groups = max(layer.n_group, 1), max(layer.topk_group, 1)
    return Routing(layer.top_k, "sigmoid", *groups, layer.renormalize, layer.routed_scaling_factor)


def _config_of(layer: Any, folder: str) -> MoEConfig | None:
    """None for a family that only FastDeploy knows."""
    restatement, number = restatement_of(folder), number_of(layer)
    if restatement and number in restatement.readers:
        moe = restatement.readers[number].config
    elif find_family(str(language_model(config := _read(folder))["model_type"])):
        moe = architecture_of(config, number).moe
    else:
        return None
    return moe.of_images() if moe.num_image_experts and is_for_images(layer) else moe


def _read(folder: str) -> dict[str, Any]:
    return Folder(folder).read_json("config.json")


def of_checkpoint(layer: Any) -> Routing | None:
    """None outside FastDeploy. Refuses the settings that `NVFP4MoE.from_pretrained` refuses."""
    folder = setting(layer, "model_config.model")
    if not folder:
        return None
    if (moe := _config_of(layer, folder)) is None:
        # Of a family that only FastDeploy knows, this is the one setting whose meaning is certain.
        routing, normalizes = of_layer(layer), language_model(_read(folder)).get("norm_topk_prob")
        return routing if normalizes is None else routing._replace(renormalize=bool(normalizes))
    if moe.activation != "silu" and getattr(layer, "activation", "swiglu") == "swiglu":
        # The experts could follow, but not the shared and dense MLPs, which are FastDeploy's.
        found = f"hidden_act {moe.activation!r}" if moe.limit is None else "a swiglu_limit"
        raise CheckpointError(f"config.json has {found}, but FastDeploy runs plain SwiGLU")
    lacking = ("groups_by_best", "input_norm_eps", "expert_scales", "shared_gate", "weigh_inputs")
    for trait in (trait for trait in (*lacking, "hash_vocab_size") if getattr(moe, trait)):
        raise CheckpointError(f"{title_of(layer)} needs {trait}, which FastDeploy's blocks lack")
    routing = Routing(*(getattr(moe, field) for field in Routing._fields))
    if routing.num_experts == layer.num_experts:
        routing = routing._replace(num_experts=None)
    if layer.ep_size > 1 and (routing.num_experts or routing.top_k != layer.top_k):
        raise CheckpointError(
            f"{title_of(layer)} has the top {moe.top_k} of {moe.num_experts} experts, but under "
            f"expert parallelism every layer needs the model's {layer.top_k} of {layer.num_experts}"
        )
    return routing


def require_fastdeploys(layer: Any) -> None:
    """For experts that are left to one of FastDeploy's own methods."""
    wanted = of_checkpoint(layer)
    if wanted is None:
        return
    if wanted != (actual := of_layer(layer)):
        raise CheckpointError(
            f"{title_of(layer)} is not NVFP4, so FastDeploy would run it with {actual}, "
            f"but config.json asks for {wanted}"
        )
    restatement = restatement_of(setting(layer, "model_config.model"))
    if restatement and restatement.is_pulled(number_of(layer)):
        raise CheckpointError(f"{title_of(layer)} is in a layout that only NVFP4 layers can load")
