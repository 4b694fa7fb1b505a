"""Looking up a model family, and adding one from outside."""

from dataclasses import fields, replace
from importlib.metadata import entry_points
from typing import Any

from paddle_moe_ops.checkpoint.families import ALIASES, FAMILIES, Family, Shared, Stacks

_ENTRY_POINTS = "paddle_moe_ops.families"
_CHOICES = {
    "scoring": ("softmax", "sigmoid", "sqrtsoftplus"),
    "activation": (None, "silu", "gelu", "gelu_tanh", "relu2", "swigluoai"),
}
_OPTIONAL_KEYS = (
    *("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "topk_method"),
    *("swiglu_limit", "hidden_act", "hidden_activation", "moe_latent_size", "rms_norm_eps"),
)


def find_family(model_type: str) -> str | None:
    """Its key in `FAMILIES`. An installed package registers it by an entry point of its name."""
    name = _plain(model_type)
    if name not in FAMILIES:
        for entry in entry_points(group=_ENTRY_POINTS, name=name):
            entry.load()()
    return name if name in FAMILIES else None


def register_family(model_type: str, *, like: str | None = None, **traits: Any) -> None:
    """Let checkpoints of this `model_type` load, in any layout and format.

    Args:
        model_type: as config.json has it for the language model.
        like: the `model_type` of a family whose traits it has, unless they are given. Without it,
            the block is SwiGLU experts under a renormalized softmax, and no more.
        traits: how it differs from that. docs/checkpoints.md lists them. `defaults` and `keys` are
            added to those of `like`.

    A family that is known already can be registered again only with the same traits.
    """
    if not (isinstance(model_type, str) and model_type):
        raise TypeError(f"model_type must be a name, but is {model_type!r}")
    base: Family | None = Family("softmax")
    if like is not None:
        base = FAMILIES.get(find_family(str(like)) or "")
    if base is None:
        raise ValueError(f"like must be one of {', '.join(FAMILIES)}, but is {like!r}")
    family = replace(base, **{key: _checked(base, key, value) for key, value in traits.items()})
    heeded = [*_OPTIONAL_KEYS, *([family.shared.size_key] if family.shared else [])]
    if unread := [key for key in traits.get("defaults", ()) if key not in heeded]:
        raise ValueError(f"defaults may have {', '.join(heeded)}, but has {unread[0]!r}")
    if FAMILIES.setdefault(_plain(model_type), family) != family:
        raise ValueError(f"{model_type} is registered already, with other traits")


def _plain(model_type: str) -> str:
    name = model_type.lower().removesuffix("_text")
    return ALIASES.get(name, name)


def _checked(base: Family, trait: str, value: Any) -> Any:
    """`value` as `Family` holds it."""
    kinds = {field.name: field.type for field in fields(Family)}
    if trait not in kinds:
        raise TypeError(f"a family has no trait {trait!r}; it has: {', '.join(kinds)}")
    if trait in _CHOICES and value not in _CHOICES[trait]:
        raise ValueError(f"{trait} must be one of {_CHOICES[trait]}, but is {value!r}")
    if trait == "shared" and value is None:
        return None
    if trait in ("shared", "stacks"):
        record = Shared if trait == "shared" else Stacks
        if not (isinstance(value, tuple) and [type(name) for name in value[:2]] == [str, str]):
            raise TypeError(f"{trait} must be ({', '.join(record._fields)}), but is {value!r}")
        return record(*value)
    is_dict = isinstance(getattr(base, trait), dict)
    kind: Any = dict if is_dict else kinds[trait]
    if not isinstance(value, kind):
        raise TypeError(f"{trait} must be {getattr(kind, '__name__', kind)}, but is {value!r}")
    if trait != "projections":
        return getattr(base, trait) | value if is_dict else value
    if value.keys() - {"gate"} != {"up", "down"}:
        raise ValueError(f"projections must name up, down and perhaps gate, but is {value!r}")
    return {role: str(value[role]) for role in ("gate", "up", "down") if role in value}
