"""Storing a checkpoint's blocks in another layout, without changing a weight."""

import re
from collections import defaultdict

import numpy as np

ROLES = {"w1": "gate", "w3": "up", "w2": "down"} | {f"{r}_proj": r for r in ("gate", "up", "down")}
OF_MATRIX = re.compile(
    r"(.*\.(?:experts\.\d+|shared_experts?))\.(\w+)\.(weight\w*|input_scale|bias)"
)
OF_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_?(.*)")
COMPRESSED = {
    "weight": "weight_packed",
    "weight_scale_2": "weight_global_scale",
    "input_scale": "input_global_scale",
}
# How a stack's tensors follow its module's name, given how those of a matrix follow a dot.
STYLES = {
    "modelopt": lambda suffix: "" if suffix == "weight" else f"_{suffix}",
    "short": lambda suffix: f"_{suffix}".removeprefix("_weight"),
    "module": lambda suffix: f".{suffix}",
    "vllm": lambda suffix: f"_{suffix}",
}


def _matrices(tensors, interleaved):
    """Takes out the experts' tensors, by owner, role and suffix. Stacks are ModelOpt's."""
    found = defaultdict(lambda: defaultdict(dict))
    for name in list(tensors):
        if match := OF_MATRIX.fullmatch(name):
            found[match[1]][ROLES[match[2]]][match[3]] = tensors.pop(name)
    count = {m[1]: len(t) for n, t in tensors.items() if (m := OF_STACK.fullmatch(n)) and t.ndim}
    for match in filter(None, map(OF_STACK.fullmatch, list(tensors))):
        stack, roles = tensors.pop(match[0]), match[2].split("_")
        for expert in range(count[match[1]]):
            whole = stack[expert].T if stack.ndim else stack
            for place, role in enumerate(roles):
                part = whole
                if whole.ndim:
                    halves = np.split(whole, len(roles))
                    part = whole[place :: len(roles)] if interleaved else halves[place]
                found[f"{match[1]}.{expert}"][role][match[3] or "weight"] = part
    return found


def _joined(gate, up, interleaved):
    if not gate.ndim:
        return np.stack([gate, up])
    return np.stack([gate, up], int(interleaved)).reshape(-1, *gate.shape[1:])


def relayout(
    tensors,
    *,
    stack=None,
    fused=None,
    names=("gate_proj", "up_proj", "down_proj"),
    compressed=False,
    transposed=False,
    interleaved=False,
):
    """In place. `stack` is one of `STYLES`, and `fused` the name of gate and up together."""
    stacks = defaultdict(list)
    owners = _matrices(tensors, interleaved)
    for owner in sorted(owners, key=lambda owner: (len(owner), owner)):
        by_role, is_routed = owners[owner], owner[-1].isdigit()
        modules = {n: by_role[r] for n, r in zip(names, ("gate", "up", "down"), strict=True)}
        if fused and (gate := modules.pop(names[0])):
            up = modules.pop(names[1])
            modules[fused] = {s: _joined(gate[s], up[s], interleaved and is_routed) for s in gate}
        for module, parts in modules.items():
            for suffix, array in parts.items():
                if compressed and "weight_scale_2" in parts and suffix in COMPRESSED:
                    array = array if suffix == "weight" else 1 / array
                    suffix = COMPRESSED[suffix]
                is_stacked = stack and is_routed
                if transposed and array.ndim == 2 and (is_stacked or not stack):
                    array = array.T
                if is_stacked:
                    stacks[f"{owner.rpartition('.')[0]}.{module}{STYLES[stack](suffix)}"] += [array]
                else:
                    tensors[f"{owner}.{module}.{suffix}"] = np.asarray(array)
    tensors.update({name: np.stack(arrays) for name, arrays in stacks.items()})


def rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def as_transformers_5_holds_ernie_vl(tensors, count=4):
    for name in list(tensors):
        block, _, part = name.partition(".mlp.")
        if part.startswith("gate.weight"):
            kind = "vision" if part.endswith("_1") else "text"
            tensors[f"{block}.mlp.{kind}_moe.gate.weight"] = tensors.pop(name).T
        elif part.startswith("moe_statics"):
            for kind, row in zip(("text", "vision"), tensors.pop(name), strict=True):
                tensors[f"{block}.mlp.{kind}_moe.gate.{part}"] = row[None]
        elif part.startswith("experts."):
            _, number, rest = part.split(".", 2)
            images, number = divmod(int(number), count)
            kind = "vision" if images else "text"
            tensors[f"{block}.mlp.{kind}_moe.experts.{number}.{rest}"] = tensors.pop(name)
