"""Building the PaddleFormers model that a config.json describes, with no weights yet."""

import importlib
import inspect
from collections.abc import Container
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer

from paddle_moe_ops._integrations.paddleformers.overrides import (
    ErnieModel,
    LatentAttention,
    override,
)
from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.checkpoint.by_layer import own_settings
from paddle_moe_ops.checkpoint.config import section


class Model(NamedTuple):
    model_types: tuple[str, ...]  # of the checkpoints that it can hold
    defaults: dict[str, Any]  # transformers', where PaddleFormers has others
    first_moe_layer: str | None = None  # the setting that gives it; Qwen has none


GENERATION_CONFIG = "generation_config.json"
_UNTIED = {"tie_word_embeddings": False}
MODELS = {
    "Qwen2MoeForCausalLMDeprecated": Model(("qwen2_moe",), _UNTIED),
    "Qwen3MoeForCausalLMDeprecated": Model(("qwen3_moe",), _UNTIED),
    "DeepseekV3ForCausalLM": Model(("deepseek_v3", "kimi_k2"), _UNTIED, "first_k_dense_replace"),
    "Glm4MoeForCausalLMDeprecated": Model(("glm4_moe",), _UNTIED, "first_k_dense_replace"),
    "Ernie4_5_MoeForCausalLM": Model(
        ("ernie4_5_moe",),
        {"tie_word_embeddings": True, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5},
        "moe_layer_start_index",
    ),
}
# What the models read besides their configs' arguments. Other keys of config.json are dropped,
# since PaddleFormers would take some for its switches of training and parallelism.
_ALSO_READ = (
    *("head_dim", "tie_word_embeddings", "rope_interleave", "num_local_experts"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_FOR_INFERENCE = {
    "num_nextn_predict_layers": 0,  # with draft layers, DeepSeek cuts the last token off its input
    "moe_subbatch_token_num_before_dispatch": 0,
    "moe_group": "dummy",
    "use_cache": True,
}
# What PaddleFormers takes once for all layers, and no tensor's shape would show to be wrong.
_SAME_IN_ALL_LAYERS = (
    *("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor", "rope_interleave"),
    *("sliding_window", "use_sliding_window", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_LATENT_EPSILON = 1e-6  # of DeepSeek's two inner norms, whatever rms_norm_eps is


def model_of(model_class: type) -> Model:
    """Refuses any other class than those of `MODELS` and their subclasses."""
    if not isinstance(model_class, type):
        raise TypeError(f"model_class must be a class, but is {model_class!r:.60}")
    for kind in model_class.__mro__:
        if kind.__module__.startswith("paddleformers.") and kind.__name__ in MODELS:
            return MODELS[kind.__name__]
    name = model_class.__name__
    if f"{name}Deprecated" in MODELS:
        raise TypeError(f"{name} builds a PaddleFleet model: give {name}Deprecated instead")
    raise TypeError(f"{name} is not supported; these of PaddleFormers are: {', '.join(MODELS)}")


def build(model_class: Any, given: dict[str, Any], dtype: str, *, has_head: bool) -> Layer:
    """A model whose parameters hold no memory, and whose layers all have a dense MLP.

    Args:
        given: the language model's part of config.json.
        has_head: whether the files hold `lm_head`, which is then not tied to the embedding.
    """
    model = model_of(model_class)
    _require_computable(model_class.__name__, model, given)
    settings = _settings(model_class.config_class, model.defaults | given)
    settings["tie_word_embeddings"] = bool(settings["tie_word_embeddings"]) and not has_head
    settings |= {"dtype": dtype, "fuse_rms_norm": paddle.get_device() != "cpu"}  # no CPU kernel
    try:
        config = model_class.config_class(**settings)
        with paddle.LazyGuard():
            built = _construct(model_class, config, _while_building(model, config))
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"PaddleFormers cannot build {model_class.__name__} from config.json: {error!r}"
        ) from error
    built.tie_weights()
    if config.model_type == "ernie4_5_moe":
        override(built, ErnieModel)
    if config.model_type == "deepseek_v3":
        for layer in built.model.layers:
            _mend_latent_attention(layer.self_attn)
    return built


def require_alike_layers(given: dict[str, Any], layers: int, moe_layers: Container[int]) -> None:
    """Only the MoE blocks can follow settings that differ by layer, or be clamped."""
    # Or else the model's own rope_parameters would pass for a table of layers.
    tables = {key: value for key, value in given.items() if key not in _SAME_IN_ALL_LAYERS}
    for layer in range(layers):
        dense = () if layer in moe_layers else ("swiglu_limit", "hidden_act")
        own, places = own_settings(tables, layer, (*_SAME_IN_ALL_LAYERS, *dense))
        if dense and own.pop("swiglu_limit", given.get("swiglu_limit")):
            place = places.get("swiglu_limit", "swiglu_limit")
            raise CheckpointError(f"config.json has {place}, but a dense MLP cannot be clamped")
        for key, value in own.items():
            if value != given.get(key):
                raise CheckpointError(
                    f"config.json has {places[key]}, but the model takes one {key} for all layers"
                )


def generation_config(settings: dict[str, Any]) -> Any:
    """From the content of generation_config.json. The model's config supplies missing token ids."""
    kind = importlib.import_module("paddleformers.generation").GenerationConfig
    try:
        # With that flag, `generate` would go back to the model's config.
        return kind(**settings | {"_from_model_config": False})
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"PaddleFormers refuses {GENERATION_CONFIG}: {error}") from error


def _require_computable(name: str, model: Model, given: dict[str, Any]) -> None:
    if (model_type := str(given.get("model_type")).lower()) not in model.model_types:
        fitting = [name for name, other in MODELS.items() if model_type in other.model_types]
        raise CheckpointError(
            f"config.json has model_type {model_type!r}, which {name} cannot hold: "
            + (f"give {fitting[0]}" if fitting else "load its blocks with NVFP4MoE.from_pretrained")
        )
    if given.get("use_sliding_window"):
        raise CheckpointError("config.json has use_sliding_window, which is not supported")


def _settings(config_class: type, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `config_class`, from the spellings of transformers 4 or 5."""
    known = {*inspect.signature(config_class).parameters, *_ALSO_READ} - {"kwargs"}
    settings = {key: value for key, value in given.items() if key in known}
    # DeepSeek's config derives its head_dim, and to the others null is no default.
    if settings.get("head_dim") is None or "qk_rope_head_dim" in known:
        settings.pop("head_dim", None)
    settings["sliding_window"] = None  # a size alone would shorten the KV cache

    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = section(given.get(key), f"{key} of config.json")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "yarn"):
        raise CheckpointError(f"config.json has {key} of type {kind!r}; only yarn is supported")
    for name in ("rope_theta", "partial_rotary_factor"):  # which transformers 5 moved in there
        if name in rope:
            settings[name] = rope.pop(name)
    rope |= {"rope_type": kind, "rope_theta": settings.get("rope_theta", 10_000.0)}
    settings.pop("rope_scaling", None)
    return settings | {"rope_parameters": rope} | _FOR_INFERENCE


def _while_building(model: Model, config: Any) -> dict[str, Any]:
    """The settings that differ from the checkpoint's until the model stands."""
    key, layers = model.first_moe_layer, config.num_hidden_layers
    changes: dict[str, Any] = {key: layers} if key else {"num_experts": 0}
    # PaddleFormers passes over YaRN's factor, and takes the ratio of these two lengths for it.
    rope = config.rope_parameters
    if rope.get("factor") and (original := rope.get("original_max_position_embeddings")):
        changes["max_position_embeddings"] = rope["factor"] * original
    # DeepSeek's attention reads a factor whatever the type.
    return changes | {"rope_parameters": {"factor": 1.0} | rope}


def _construct(model_class: Any, config: Any, changes: dict[str, Any]) -> Layer:
    true = {key: getattr(config, key) for key in changes}
    config.update(changes)
    built = model_class.from_config(config)
    config.update(true)
    return built


def _mend_latent_attention(attention: Layer) -> None:
    override(attention, LatentAttention)
    attention.q_a_layernorm.variance_epsilon = _LATENT_EPSILON
    attention.kv_a_layernorm.variance_epsilon = _LATENT_EPSILON
    if attention.q_lora_rank is None:
        del attention.q_a_layernorm  # which is built though nothing calls it
