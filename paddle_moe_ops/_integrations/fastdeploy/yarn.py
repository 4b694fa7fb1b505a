"""gpt-oss's YaRN. FastDeploy rounds the ends of its ramp, though config.json says not to."""

import sys
from typing import Any

from paddle_moe_ops._integrations.fastdeploy.patching import Function
from paddle_moe_ops._integrations.fastdeploy.settings import served


def get_rope_impl(
    original: Function,
    rotary_dim: int,
    base: float,
    position_ids: Any,
    model_config: Any = None,
    partial_rotary_factor: float = 1,
) -> Any:
    arguments = rotary_dim, base, position_ids, model_config, partial_rotary_factor
    scaling = getattr(model_config, "rope_scaling", None) or {}
    if scaling.get("truncate", True) or str(model_config.model) not in served:
        return original(*arguments)
    rope: Any = sys.modules[original.__module__]

    def exact_range(fast: float, slow: float, dim: int, *rest: float) -> tuple[float, float]:
        low, high = (rope.yarn_find_correction_dim(turns, dim, *rest) for turns in (fast, slow))
        return max(low, 0), min(high, dim - 1)

    rounded_range, rope.yarn_find_correction_range = rope.yarn_find_correction_range, exact_range
    try:
        return original(*arguments)
    finally:
        rope.yarn_find_correction_range = rounded_range
