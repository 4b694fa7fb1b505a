"""The settings of one layer, where config.json has some that differ by layer."""

from collections.abc import Container, Iterator
from typing import Any

from paddle_moe_ops.checkpoint.errors import CheckpointError

# The spellings of one setting, by precedence. A layer's own value displaces all of the model's.
EXPERT_COUNT = ("n_routed_experts", "moe_num_experts", "num_experts", "num_local_experts")
TOP_K = (
    *("num_experts_per_tok", "moe_k", "top_k_experts", "num_experts_per_token"),
    *("experts_per_token", "moe_topk", "moe_top_k"),
)
EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_dim")

_SIZES = (*EXPERT_COUNT, *TOP_K, *EXPERT_WIDTH)
_OVERRIDES = ("block_configs", "per_layer_config")  # each has an object for a layer
_OTHER_MODULES = ("attention", "mamba")  # within such an object
_PLURALS = {"swiglu_limits": "swiglu_limit", "swiglu_limits_shared": "swiglu_limit_shared"}
_LAYER_LISTS = ("layers_block_type", "hybrid_override_pattern", "block_configs")


def count_layers(config: dict[str, Any]) -> int | None:
    """Without the draft layers. None if `config`, whose keys are in lower case, does not say."""
    count = config.get("num_hidden_layers")
    if isinstance(count, int | float) and 0 <= count < 2**31:
        return int(count)
    lists = (config.get(key) for key in _LAYER_LISTS)
    return next((len(kinds) for kinds in lists if kinds and isinstance(kinds, list | str)), None)


def overridden(config: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    groups = (EXPERT_COUNT, TOP_K, EXPERT_WIDTH)
    displaced = {key for keys in groups if own.keys() & keys for key in keys}
    return {key: value for key, value in config.items() if key not in displaced} | own


def own_settings(
    config: dict[str, Any], layer: int, keys: Container[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Those of `keys` that `config` gives for this layer alone, and the place of each in it."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for place, key, value in _candidates(config, layer, keys):
        # A block config lists every key, with null for those that the model decides.
        if value is None and ("block_configs" in place or key in _SIZES):
            continue
        value = 0 if value is None and key.startswith("swiglu_limit_") else value
        if values.setdefault(key, value) != value:
            raise CheckpointError(
                f"config.json has both {places[key]} = {values[key]!r:.60} "
                f"and {place} = {value!r:.60}"
            )
        places.setdefault(key, place)
    return values, places


def _candidates(
    config: dict[str, Any], layer: int, keys: Container[str]
) -> Iterator[tuple[str, str, Any]]:
    count = count_layers(config)
    draft = None if count is None or layer < count else layer - count
    for name, table in config.items():
        if not (table and isinstance(table, list | dict)):
            continue
        key = _PLURALS.get(name, name.removesuffix("_per_layer"))
        if name in _OVERRIDES or key in keys:
            index, may_end = layer, draft is not None
            if isinstance(table, list) and count and len(table) < count:
                _require_dense_layers(name, key, table, count)
        elif draft is not None and name.removeprefix("mtp_") in _OVERRIDES:
            index, may_end = draft, False
        else:
            continue
        for entry in _entries(name, table, index, may_end):
            if key in keys:
                yield f"{name}[{index}]", key, entry
            else:
                yield from _flattened(f"{name}[{index}]", entry, keys)


def _require_dense_layers(name: str, key: str, table: list[Any], count: int) -> None:
    """Refuses a short list, unless an entry for a layer without experts shows that none is skipped.

    A list of the MoE layers alone would give each layer the entry of another.
    """
    is_size = key in _SIZES
    kinds = (entry.get("block_type") for entry in table if isinstance(entry, dict))
    has_dense = (is_size and 0 in table) or any(kind not in (None, "moe") for kind in kinds)
    if not has_dense and any(entry != table[0] for entry in table):
        raise CheckpointError(
            f"config.json lists {len(table)} layers in {name}, which fits both the first of its "
            f"{count} layers and the MoE layers alone: give each layer an entry, dense ones too"
        )


def _entries(name: str, table: list[Any] | dict[str, Any], index: int, may_end: bool) -> list[Any]:
    """The layer's entry, or none."""
    if isinstance(table, dict):
        if odd := [number for number in table if not number.isdecimal()]:
            raise CheckpointError(f"config.json has {odd[0]!r:.60} in {name}, not a layer's number")
        return [entry for number, entry in table.items() if number.lstrip("0") == f"{index or ''}"]
    if index < len(table):
        return [table[index]]
    if all(entry == table[0] for entry in table):
        return table[:1]
    if not may_end:
        raise CheckpointError(
            f"config.json lists {len(table)} layers in {name}, and so lacks number {index}"
        )
    return []


def _flattened(place: str, entry: Any, keys: Container[str]) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(entry, dict | None):
        raise CheckpointError(f"{place} of config.json must be a JSON object, but is {entry!r:.60}")
    for key, value in (entry or {}).items():
        if key.lower() in keys:
            yield f"{place}.{key}", key.lower(), value
        elif isinstance(value, dict) and key.lower() not in _OTHER_MODULES:
            yield from _flattened(f"{place}.{key}", value, keys)
