"""In NumPy, the results that tests/data/make_stable.py stored, from the inputs stored with them."""

import numpy as np
import reference
import reference_quantizer
import reference_rope
from files import all_tensors
from tensors import rounded

NVFP4_KEYS = ("weight", "weight_scale", "weight_scale_2")


def under(prefix, arrays):
    return {
        k.removeprefix(f"{prefix}."): a for k, a in arrays.items() if k.startswith(f"{prefix}.")
    }


def _weight(state):
    if "weight_scale" in state:
        return reference.Weight(*(state[key] for key in NVFP4_KEYS))
    return reference.Plain(state["weight"]) if state else None


def _linear(x, state):
    if "input_scale" in state:
        x = reference.round_activations(x, state["input_scale"])
    return x @ _weight(state).decode(()).T + state.get("bias", 0)


def _experts(x, state, ids, weights, **options):
    modules = {role: under(f"{role}_proj", state) for role in ("gate", "up", "down")}
    for role, module in modules.items():
        options |= {
            f"{role}_{key}": module[key] for key in ("bias", "input_scale") if key in module
        }
    return reference.moe(x, list(map(_weight, modules.values())), ids, weights, **options)


def _block(x, state, given):
    router, options = (
        under("gate", state),
        {k: given[k] for k in ("activation", "limit") if k in given},
    )
    ids, scores = reference.route(
        _linear(x, router),
        given["top_k"],
        given.get("scoring", "softmax"),
        router.get("e_score_correction_bias", 0),
        given.get("n_group", 1),
        given.get("topk_group", 1),
    )
    weights = scores / scores.sum(-1, keepdims=True) * given.get("routed_scaling_factor", 1)
    inner = _linear(x, under("fc1_latent_proj", state)) if "latent_size" in given else x
    out = _experts(inner, under("experts", state), ids, weights, **options)
    if "latent_size" in given:
        out = _linear(out, under("fc2_latent_proj", state))
    if not given.get("num_shared_experts"):
        return out
    gate = under("shared_expert_gate", state)
    weights = reference.sigmoid(_linear(x, gate)) if gate else np.ones((len(x), 1))
    # The shared expert is a module of its own, or else follows the routed ones in their stack.
    own = under("shared_experts", state)
    ids = np.full((len(x), 1), 0 if own else given["num_experts"])
    return out + _experts(x, own or under("experts", state), ids, weights, **options)


def layer(given, state, x, ids, weights):
    """`given` is the layer's entry in layers.json."""
    if given["class"] == "NVFP4Linear":
        return _linear(x, state)
    if given["class"] == "NVFP4Experts":
        return _experts(x, state, ids, weights)
    return _block(x, state, given)


def functions(arrays):
    """Of a masked result, the rows under the mask."""
    x, slabs, counts, ids, weights, scale, heads, cos, sin, positions, table = under(
        "input", arrays
    ).values()
    experts = [reference.Weight(**under(role, arrays)) for role in ("gate", "up", "down")]
    input_scales = {key: arrays[key] for key in ("up_input_scale", "down_input_scale")}
    q, rows = reference_quantizer.quantize(x), reference.round_activations(x, scale)
    block_scales = reference.quantize_activations(x, 1 / scale)[1]

    def product(x, group):
        return x @ experts[1].decode(group).T

    def contiguous(x):
        return np.vstack([product(r, g) for g, r in enumerate(np.split(x, np.cumsum(counts)[:-1]))])

    def masked_moe(**options):
        return reference.masked(
            lambda x, group: reference.expert(x, experts, group, "gelu", **options), slabs, counts
        )

    def rope(x, **layout):
        layout |= {"head_dim": 32, "order": "interleaved"}
        return reference_rope.serving(rounded(x, "float16"), positions, table, "float16", **layout)

    return {
        "codes": q.codes,
        "repacked": q.decode(),
        "swizzled": reference.swizzle(block_scales),
        "unswizzled": block_scales,
        "moe": reference.moe(x, experts, ids - 1, weights, True, activation="gelu"),
        "masked_moe": masked_moe(),
        "masked_moe_w4a4": masked_moe(**input_scales),
        "contiguous_gemm": contiguous(x),
        "contiguous_gemm_w4a4": contiguous(rows),
        "masked_gemm": reference.masked(product, slabs, counts),
        "rope": reference_rope.forward(heads, cos, sin, "float16"),
        "rope_in_place": rope(q.decode()),
        "rope_in_place_key": rope(rows, rotary_offset=8),
    }


def mixtral(folder, x):
    stored = under("model.layers.0.block_sparse_moe", all_tensors(folder))
    state = {"gate.weight": stored["gate.weight"].astype("f")}
    for role, matrix in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        for key in NVFP4_KEYS:
            stack = np.stack([stored[f"experts.{e}.{matrix}.{key}"] for e in range(4)])
            state[f"experts.{role}_proj.{key}"] = stack.view("B") if stack.itemsize == 1 else stack
    return _block(x, state, {"top_k": 2})


def gpt_oss(folder, x):
    """Its stacks are `[E, K, N]`, and gate and up alternate."""
    stored = under("model.layers.0.mlp", all_tensors(folder))
    state = {f"gate.{key}": stored[f"router.{key}"].astype("f") for key in ("weight", "bias")}
    places = {
        "gate": ("gate_up", np.s_[::2]),
        "up": ("gate_up", np.s_[1::2]),
        "down": ("down", np.s_[:]),
    }
    for role, (stack, rows) in places.items():
        source, target = f"experts.{stack}_proj", f"experts.{role}_proj"
        codes, scales = (
            stored[source + s][..., rows].swapaxes(1, 2) for s in ("", "_weight_scale")
        )
        state |= {
            f"{target}.weight": codes,
            f"{target}.weight_scale": scales.view(np.uint8),
            f"{target}.weight_scale_2": np.full(len(codes), stored[f"{source}_weight_scale_2"]),
            f"{target}.bias": stored[f"{source}_bias"][..., rows].astype("f"),
        }
    return _block(x, state, {"top_k": 3, "activation": "swigluoai"})
