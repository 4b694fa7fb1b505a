"""What config.json says of a model's MoE blocks."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.by_layer import (
    EXPERT_COUNT,
    EXPERT_WIDTH,
    TOP_K,
    overridden,
    own_settings,
)
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import ACTIVATIONS, FAMILIES, Family
from paddle_moe_ops.checkpoint.moe_config import MoEConfig
from paddle_moe_ops.checkpoint.registry import find_family
from paddle_moe_ops.checkpoint.settings import MEANINGS, require_agreement

T = TypeVar("T", int, float, bool, str)

LATENT_MODULES = ("fc1_latent_proj", "fc2_latent_proj")  # to the routed experts, and back
_HASH_LAYERS = 3  # DeepSeek-V4's, where config.json does not say


class Architecture(NamedTuple):
    model_type: str
    family: Family
    moe: MoEConfig
    shared_width: int  # of the shared MLP. It need not be a multiple of an expert's width


def section(value: object, name: str) -> dict[str, Any]:
    """A JSON object with its keys in lower case. Null is an empty one."""
    if not isinstance(value, dict | None):
        raise CheckpointError(f"{name} must be a JSON object, but is {value!r:.60}")
    return {key.lower(): item for key, item in (value or {}).items()}


def language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of a multimodal model's text part, or else all of them."""
    outer = section(config, "config.json")
    key = "llm_config" if outer.get("text_config") is None else "text_config"
    inner = section(outer.get(key), f"{key} of config.json")
    return (
        outer | inner | ({} if inner.get("model_type") else {"model_type": outer.get("model_type")})
    )


def family_of(config: dict[str, Any]) -> tuple[str, Family]:
    named = _value(language_model(config), str, "model_type")
    if (model_type := find_family(named)) is None:
        raise CheckpointError(
            f"model_type {named!r} is not supported; these are: {', '.join(FAMILIES)}. "
            "paddle_moe_ops.checkpoint.register_family adds another"
        )
    return model_type, FAMILIES[model_type]


def architecture_of(
    config: dict[str, Any], layer: int = 0, *, num_experts: int | None = None
) -> Architecture:
    """That of layer number `layer`. `num_experts` stands in for the config's number."""
    model_type, family = family_of(config)
    given = language_model(config)
    for usual, own in family.keys.items():
        spellings = {usual: own.lower(), f"{usual}_per_layer": f"{own.lower()}_per_layer"}
        given = overridden(given, {k: given.pop(v) for k, v in spellings.items() if v in given})
    # With image experts, a list has a size for the text experts and one for those.
    sizes = () if family.image_experts else (*EXPERT_COUNT, *EXPERT_WIDTH, "intermediate_size")
    keys = {*MEANINGS, *sizes, *family.defaults, *family.assumed}
    keys |= {family.shared.size_key} if family.shared else set()
    settings, places = own_settings(given, layer, keys)
    # What is left of a list says nothing of this layer.
    given = {k: v for k, v in given.items() if not (k in keys and isinstance(v, list | dict))}
    given = overridden(given, settings | ({EXPERT_COUNT[0]: num_experts} if num_experts else {}))
    try:
        architecture = _architecture(model_type, family, given)
    except CheckpointError as error:
        if not places:
            raise
        listed = ", ".join(places.values())
        raise CheckpointError(f"{error} (layer {layer} takes {listed})") from error
    if not (family.hash_table and _is_hash_layer(language_model(config), layer)):
        return architecture
    vocabulary = _value(given, int, "vocab_size")
    moe = replace(architecture.moe, correction_bias=False, hash_vocab_size=vocabulary)
    return architecture._replace(moe=moe)


def _architecture(model_type: str, family: Family, given: dict[str, Any]) -> Architecture:
    if family.bias_switch and given.get(family.bias_switch) is False:
        family = replace(family, correction_bias=None)
    config = {"hidden_act": "silu"} | family.defaults | given

    def optional(key: str, otherwise: T) -> T:
        """A key that the family's own code does not read is left to `require_agreement`."""
        if key not in family.defaults or config[key] is None:
            return otherwise
        return _value(config, type(otherwise), key)

    images = _split_off_images(config) if family.image_experts else None
    intermediate = _width(config, *EXPERT_WIDTH, "intermediate_size")
    shared_width = 0
    if family.shared and not (key := family.shared.size_key).endswith("experts"):
        shared_width = _width(config, key)
    elif family.shared and config.get(key) is not None:
        shared_width = _value(config, int, key) * intermediate
    activation, limit = _clamped(config, family.activation or _activation(config, family))
    reads_norm = "norm_topk_prob" in family.defaults
    is_latent = "moe_latent_size" in family.defaults and config["moe_latent_size"] is not None
    has_groups = optional("topk_method", "").lower() != "greedy"
    n_group, topk_group = (optional(k, 1) if has_groups else 1 for k in ("n_group", "topk_group"))
    moe = MoEConfig(
        hidden_size=_width(config, "hidden_size"),
        intermediate_size=intermediate,
        num_experts=_value(config, int, *EXPERT_COUNT),
        top_k=_value(config, int, *TOP_K),
        num_shared_experts=-(-shared_width // intermediate),
        activation=activation,
        limit=limit,
        scoring=family.scoring,
        correction_bias=family.correction_bias is not None,
        n_group=n_group,
        topk_group=topk_group,
        renormalize=optional("norm_topk_prob", False) if reads_norm else family.renormalize,
        routed_scaling_factor=optional("routed_scaling_factor", 1.0),
        shared_gate=bool(shared_width and family.shared and family.shared.gate),
        gated="gate" in family.projections,
        expert_biases=family.expert_biases,
        latent_size=_width(config, "moe_latent_size") if is_latent else None,
        router_bias=family.router_bias is not None,
        weigh_inputs=family.weighs_input,
        groups_by_best=family.groups_by_best and topk_group < n_group,
        input_norm_eps=optional("rms_norm_eps", 1e-6) if family.input_norm else None,
        expert_scales=family.expert_scales is not None,
        num_image_experts=_value(images, int, *EXPERT_COUNT) if images else 0,
        image_intermediate_size=_width(images, *EXPERT_WIDTH) if images else None,
    )
    # Null stands for "none", but some read it as "the default". Refuse it where the two differ.
    is_ambiguous = {
        "routed_scaling_factor": family.defaults.get("routed_scaling_factor", 1) != 1,
        "topk_group": moe.n_group > 1,
    }
    for key in filter(is_ambiguous.get, is_ambiguous):
        if config.get(key) is None:
            raise CheckpointError(f"config.json has {key} = null: give the model's number")
    if moe.input_norm_eps == 0:
        raise CheckpointError("config.json has rms_norm_eps = 0, but it must be positive")
    _require_routable(moe)
    if images:
        _require_routable(moe.of_images())
    require_agreement(given, model_type, family, moe)
    return Architecture(model_type, family, moe, shared_width)


def _split_off_images(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the sizes of the image experts, and leaves those of the text experts in `config`."""
    images = {key: config.get(key) for key in (*EXPERT_COUNT, *EXPERT_WIDTH)}
    for key, pair in images.items():
        if isinstance(pair, list) and len(pair) == 2:
            config[key], images[key] = pair
    return images


def _is_hash_layer(given: dict[str, Any], layer: int) -> bool:
    """In a family that has such layers: whether this one chooses experts by the token's id."""
    if isinstance(kinds := given.get("mlp_layer_types"), list):
        return kinds[layer : layer + 1] == ["hash_moe"]
    return layer < _value(given | {"default": _HASH_LAYERS}, int, "num_hash_layers", "default")


def _value(config: dict[str, Any], kind: type[T], *spellings: str) -> T:
    key = next((key for key in spellings if config.get(key) is not None), None)
    if key is None:
        raise CheckpointError(f"config.json has no {' or '.join(spellings)}")
    value = config[key]
    # JSON has one kind of number, so 2 and 2.0 both pass. A boolean is no number.
    is_number = type(value) in (int, float) and 0 <= value < 2**31
    if not (type(value) is kind if kind in (bool, str) else is_number and kind(value) == value):
        raise CheckpointError(
            f"config.json has {key} = {value!r}, which is no valid {kind.__name__}"
        )
    return kind(value)


def _width(config: dict[str, Any], *spellings: str) -> int:
    width = _value(config, int, *spellings)
    if width == 0 or width % BLOCK_SIZE:
        key = next(key for key in spellings if config.get(key) is not None)
        raise CheckpointError(
            f"config.json has {key} = {width}, but NVFP4 needs a positive multiple of {BLOCK_SIZE}"
        )
    return width


def _activation(config: dict[str, Any], family: Family) -> str:
    key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    name = _value(config, str, key).lower()
    if name not in ACTIVATIONS:
        raise CheckpointError(
            f"config.json has {key} = {name!r}; these are supported: {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


def _clamped(config: dict[str, Any], activation: str) -> tuple[str, float | None]:
    """The activation and its limit, under `swiglu_limit`, which means the same in every family."""
    if config.get("swiglu_limit") is None:
        return activation, 7.0 if activation == "swigluoai" else None
    limit = _value(config, float, "swiglu_limit")
    if activation == "swigluoai":
        if not limit:
            raise CheckpointError("config.json has swiglu_limit = 0, but swigluoai always clamps")
        return activation, limit
    if not limit:  # DeepSeek's spelling of none
        return activation, None
    if activation != "silu":
        raise CheckpointError(
            f"config.json has swiglu_limit = {limit:g}, but only SwiGLU can be clamped, "
            f"and the activation is {activation}, by hidden_act or by the family"
        )
    return "clamped_swiglu", limit


def _require_routable(c: MoEConfig) -> None:
    if not (0 < c.topk_group <= c.n_group and c.num_experts % c.n_group == 0):
        raise CheckpointError(
            f"config.json keeps {c.topk_group} of {c.n_group} groups (topk_group, n_group), "
            f"which does not fit {c.num_experts} experts"
        )
    candidates = c.num_experts // c.n_group * c.topk_group
    if not 0 < c.top_k <= candidates:
        raise CheckpointError(f"config.json sends a token to {c.top_k} of {candidates} experts")
