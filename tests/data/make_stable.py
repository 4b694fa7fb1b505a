"""Writes tests/data/stable with the code of release 0.1.0. The folder must not exist yet.

    git worktree add ../release-1 64484ec
    PYTHONPATH=../release-1:tests/support python tests/data/make_stable.py [--out FOLDER]

It needs Paddle 3, and computes on the CPU.
"""

import argparse
import importlib
import inspect
import json
import pickle
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import paddle
import reference
from files import CHECKPOINTS, copy_of, reshard
from registry import operators_in, signature_of_operator
from tensors import cast, nvfp4, pack, tensor

import paddle_moe_ops
from paddle_moe_ops import functional as F
from paddle_moe_ops import nn
from paddle_moe_ops.checkpoint import quantize_checkpoint

PACKAGES = ["checkpoint", "compat", "distributed", "functional", "nn", "quantization"]
T, H, I, E = 16, 64, 32, 4  # noqa: E741
SIZES = {"hidden_size": H, "intermediate_size": I, "num_experts": E}
LATENT = {"gated": False, "activation": "relu2", "latent_size": 48, "num_shared_experts": 1}
GROUPED = {"scoring": "sigmoid", "correction_bias": True, "n_group": 2, "topk_group": 1}


def block(float_type="bfloat16", **options):
    return "NVFP4MoE", SIZES | {"top_k": 2} | options, float_type


def linear(**options):
    return "NVFP4Linear", {"in_features": H, "out_features": 48} | options, "bfloat16"


# The class, its arguments, and the type of the matrices that are floats.
LAYERS = {
    "grouped": block(**GROUPED, routed_scaling_factor=2.5, num_shared_experts=1),
    "biased": block(activation="swigluoai", limit=1.5, expert_biases=True, router_bias=True),
    "w4a4": block(precision="w4a4", num_shared_experts=1, shared_gate=True),
    "float_shared": block(num_shared_experts=1, shared_gate=True, unquantized=["shared_experts"]),
    "float_experts": block(
        "float16", intermediate_size=16, num_shared_experts=1, unquantized=["experts"]
    ),
    "float_latent": block(**LATENT, unquantized=["fc1_latent_proj"]),
    "float32": block(
        "float32", **LATENT, intermediate_size=16, unquantized=["shared_experts", "fc2_latent_proj"]
    ),
    "experts": ("NVFP4Experts", SIZES, None),
    "linear": linear(),
    "linear_w4a4": linear(bias=False, precision="w4a4"),
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("paddle_moe_ops")


def signature_of(function):
    """Without the annotations, whose text depends on the versions of Python and Paddle."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, value):
    if inspect.isclass(value):
        yield name
        members = {}
        for owner in filter(is_ours, reversed(value.__mro__)):
            members |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
        for key, member in sorted(members.items()):
            # A class with private fields is only ever returned.
            is_constructor = key == "__init__" and inspect.isfunction(member)
            if not key.startswith("_") or (is_constructor and ", _" not in signature_of(member)):
                yield from describe(f"{name}.{key}", getattr(member, "__func__", member))
    else:
        yield name + (signature_of(value) if inspect.isfunction(value) else "")


def public_interface():
    for package in PACKAGES:
        module = importlib.import_module(f"paddle_moe_ops.{package}")
        for name in sorted(module.__all__):
            yield from describe(f"{package}.{name}", getattr(module, name))


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def save_program(path, layer, inputs, *, any_batch):
    """Returns the operators that it holds."""
    shapes = ([None, *t.shape[1:]] if any_batch else t.shape for t in inputs)
    specs = [paddle.static.InputSpec(s, t.dtype) for s, t in zip(shapes, inputs, strict=True)]
    paddle.jit.save(layer, str(path), input_spec=specs)
    return operators_in(path)


def arrays_of(results):
    """In the order of a saved program's outputs. bfloat16 is as Paddle gives it: uint16."""
    return {f"result.{name}": results[name].numpy() for name in sorted(results)}


def random_state(rng, blank, float_type):
    """Every matrix has a gain near 1."""
    state = {}
    for key, entry in blank.items():
        shape = entry.shape
        if f"{key}_scale" in blank:
            weight = reference.random_weight(rng, *shape[:-1], 2 * shape[-1])
            state |= dict(zip([key, f"{key}_scale", f"{key}_scale_2"], weight, strict=True))
        elif key.endswith("weight"):
            state[key] = cast(rng.standard_normal(shape) / shape[-1] ** 0.5, float_type)
        elif key.endswith("input_scale"):
            state[key] = np.asarray(rng.uniform(0.01, 0.02, shape), np.float32)
        elif key.endswith("bias"):
            state[key] = cast(rng.uniform(-0.3, 0.3, shape), entry.dtype.name.lower())
    return {key: tensor(array) for key, array in state.items()}


class Layers(paddle.nn.Layer):
    def __init__(self, rng):
        super().__init__()
        for name, (kind, arguments, float_type) in LAYERS.items():
            layer = self.add_sublayer(name, getattr(nn, kind)(**arguments))
            layer.set_state_dict(random_state(rng, layer.state_dict(), float_type))

    def forward(self, x, ids, weights):
        return {
            name: layer(x, ids, weights) if name == "experts" else layer(x)
            for name, layer in self.named_children()
        }


def write_layers(out):
    rng = np.random.default_rng(0)
    model = Layers(rng)
    arguments = {name: {"class": kind, **given} for name, (kind, given, _) in LAYERS.items()}
    (out / "layers.json").write_text(json.dumps(arguments, indent=2) + "\n")
    paddle.save(model.state_dict(), str(out / "layers.pdparams"))
    x = tensor(rng.standard_normal((T, H)), "bfloat16")
    ids, weights = map(tensor, reference.random_routing(rng, T, E, 2))
    inputs = {"input.x": x, "input.ids": ids, "input.weights": weights}
    results = model(*inputs.values())
    np.savez_compressed(
        out / "layers.npz", **{k: t.numpy() for k, t in inputs.items()}, **arrays_of(results)
    )
    return save_program(out / "programs/layers", model, inputs.values(), any_batch=True)


class Functions(paddle.nn.Layer):
    """The operators that no layer calls, and the options that none passes."""

    def __init__(self, experts, input_scales):
        super().__init__()
        self.experts = pack(experts, activation="gelu", **input_scales)
        self.up = F.pack_weight(nvfp4(experts[1]))
        for packed in (
            self.experts,
            self.up,
        ):  # `paddle.jit.save` stores only a layer's own tensors
            packed._map(lambda t: self.register_buffer(f"packed_{len(self.buffers())}", t))

    def forward(self, x, slabs, counts, ids, weights, scale, heads, cos, sin, positions, table):
        q, rows = F.nvfp4_quantize(x), F.nvfp4_quantize_activations(x, scale)
        swizzled = F.swizzle_scales(rows.scales)
        query, key = F.nvfp4_dequantize(q, "float16"), F.nvfp4_dequantize(rows, "float16")
        layout = {"head_dim": 32, "order": "interleaved", "key_rotary_offset": 8}
        F.fused_partial_rope_(query, positions, table, key=key, **layout)
        return {
            "codes": q.codes,
            "repacked": F.nvfp4_dequantize(F.pack_weight(q).unpack()),
            "swizzled": swizzled,
            "unswizzled": F.unswizzle_scales(swizzled, T, H // 16),
            "moe": F.fused_moe(x, self.experts, ids, weights, expert_offset=1, weigh_inputs=True),
            "masked_moe": F.fused_moe_masked(slabs, self.experts, counts),
            "masked_moe_w4a4": F.fused_moe_masked(slabs, self.experts, counts, precision="w4a4"),
            "contiguous_gemm": F.nvfp4_grouped_gemm(x, self.up, counts),
            "contiguous_gemm_w4a4": F.nvfp4_grouped_gemm(rows, self.up, counts, dtype="float16"),
            "masked_gemm": F.nvfp4_grouped_gemm_masked(slabs, self.up, counts),
            "rope": F.fused_partial_rope(heads, cos, sin),
            "rope_in_place": query,
            "rope_in_place_key": key,
        }


def write_functions(out):
    rng = np.random.default_rng(1)
    experts = reference.random_experts(rng, E, H, I)
    input_scales = {
        f"{m}_input_scale": rng.uniform(0.01, 0.02, E).astype("f") for m in ("up", "down")
    }
    ids, weights = reference.random_routing(rng, T, E + 1, 2)
    angles = rng.uniform(0, 7, (5, 8))
    inputs = {
        "x": cast(rng.standard_normal((T, H)), "float16"),
        "slabs": cast(rng.standard_normal((E, 7, H)), "float16"),
        "counts": np.array([7, 0, 4, 5], np.int32),  # T in all
        "ids": ids,
        "weights": weights,
        "scale": np.array(0.01, np.float32),
        "heads": cast(rng.standard_normal((2, 5, 2, 24)), "float16"),
        "cos": cast(np.cos(angles).reshape(1, 5, 1, 8), "float16"),
        "sin": cast(np.sin(angles).reshape(1, 5, 1, 8), "float16"),
        "positions": rng.integers(-1, 5, T),
        "table": np.hstack([np.cos(angles), np.sin(angles)]).astype("f"),
    }
    model, tensors = Functions(experts, input_scales), list(map(tensor, inputs.values()))
    arrays = {f"input.{name}": array for name, array in inputs.items()}
    arrays |= arrays_of(model(*tensors)) | input_scales
    for name, array in arrays.items():
        if "masked" in name:  # rows past the mask are not written
            array[~reference.mask(inputs["counts"], 7)] = 0
    for role, weight in zip(("gate", "up", "down"), experts, strict=True):
        arrays |= {f"{role}.{field}": array for field, array in weight._asdict().items()}
    np.savez_compressed(out / "functions.npz", **arrays)
    return save_program(out / "programs/functions", model, tensors, any_batch=False)


def write_blocks(out):
    """The state dicts of blocks that were loaded from checkpoints."""
    layers = {"glm4_moe_modelopt": 1, "gpt_oss_modelopt": 0, "nemotron_h_modelopt_fp8": 1}
    for name, layer in layers.items():
        loaded = nn.NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer)
        (out / f"{name}.json").write_text(json.dumps(asdict(loaded.config), indent=2) + "\n")
        np.savez_compressed(
            out / f"{name}.npz", **{key: t.numpy() for key, t in loaded.state_dict().items()}
        )


def write_quantized(out):
    results = {}
    for name in ("mixtral", "gpt_oss"):
        with TemporaryDirectory() as scratch:
            source = copy_of(f"{name}_bf16", Path(scratch))
            if name == "gpt_oss":
                reshard(source, 2)
            x = tensor(np.load(source / "expected.npz")["x"], "bfloat16")
            for path in source.glob("expected*"):
                path.unlink()
            quantize_checkpoint(source, out / f"{name}_quantized")
            results[name] = nn.NVFP4MoE.from_pretrained(out / f"{name}_quantized", 0)(x)
    np.savez_compressed(out / "quantized.npz", **arrays_of(results))


def write_pickles(out):
    weight = reference.random_weight(np.random.default_rng(0), 16, 32)
    (out / "pack.pickle").write_bytes(pickle.dumps((tuple(weight), F.pack_weight(nvfp4(weight)))))
    (out / "layer.pickle").write_bytes(pickle.dumps(nn.NVFP4MoE(16, 16, 2, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "stable")
    out = parser.parse_args().out
    if Path(paddle_moe_ops.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]:
        parser.error("PYTHONPATH must begin with a checkout of release 0.1.0, not with this one")
    paddle.set_device("cpu")
    out.mkdir()
    write_lines(out / "interface.txt", public_interface())
    write_blocks(out)
    write_quantized(out)
    write_pickles(out)
    operators = {*write_layers(out), *write_functions(out)}
    write_lines(out / "operators.txt", map(signature_of_operator, sorted(operators)))


if __name__ == "__main__":
    main()
