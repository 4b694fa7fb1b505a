"""FP8 decoded from its bit fields, the stored block that has FP8 matrices, and block FP8."""

import ml_dtypes
import numpy as np
import reference
from files import CHECKPOINTS, WEIGHTS, altered, edit, expected_of, read_tensors

NEMOTRON = "nemotron_h_modelopt_fp8"
BLOCK = "backbone.layers.1.mixer"


def e4m3(array):
    bits = array.view(np.uint8).astype(int)
    exponent, mantissa = bits >> 3 & 15, bits & 7
    magnitude = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(bits & 128, -magnitude, magnitude).astype(np.float32)


def to_8_bits(x):
    """Of significand, as bfloat16 has; ties go to even."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def to_block_fp8(folder, block=(128, 128), exponents=False):
    """Stores a 16-bit checkpoint's projections as DeepSeek-V3 does. Returns all, in float32.

    Neighbouring blocks get scales of different sizes, so that a wrong one shows.
    """
    rng, decoded = np.random.default_rng(0), {}
    with altered(folder) as tensors:
        for name, values in list(tensors.items()):
            decoded[name] = values = values.astype(np.float32)
            is_projection = "proj" in name or ".experts." in name or "_linear" in name
            if values.ndim < 2 or not is_projection or name.endswith("bias"):
                continue
            *stack, n, k = values.shape
            grid = (*stack, -(-n // block[0]), -(-k // block[1]))
            scales = np.abs(values).max() / 200 * rng.uniform(1, 8, grid).astype(np.float32)
            scales = scales.astype(ml_dtypes.float8_e8m0fnu) if exponents else scales
            each = scales.astype("f").repeat(block[0], -2).repeat(block[1], -1)[..., :n, :k]
            tensors[name] = (values / each).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            decoded[name] = e4m3(tensors[name]) * each
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    edit(folder / "config.json", quantization_config=settings | {"weight_block_size": list(block)})
    return decoded


def nemotron(x, rounding=to_8_bits):
    """The block's result, with `rounding` applied to its decoded FP8 matrices."""
    stored = read_tensors(CHECKPOINTS / NEMOTRON / WEIGHTS)

    def matrix(module):
        name = f"{BLOCK}.{module}.weight"
        if f"{name}_scale_2" in stored:
            return reference.Weight(
                *(stored[name + s] for s in ("", "_scale", "_scale_2"))
            ).decode()
        if f"{name}_scale" in stored:
            return rounding(e4m3(stored[name]) * stored[f"{name}_scale"])
        return stored[name].astype(np.float32)

    def mlp(x, module):
        hidden = np.maximum(x @ matrix(f"{module}.up_proj").T, 0) ** 2
        return hidden @ matrix(f"{module}.down_proj").T

    bias = stored[f"{BLOCK}.gate.e_score_correction_bias"]
    ids, scores = reference.route(x @ matrix("gate").T, 3, "sigmoid", bias, 2, 1)
    scores *= 2.5 / scores.sum(-1, keepdims=True)
    latent = x @ matrix("fc1_latent_proj").T
    weights = [(scores * (ids == expert)).sum(-1, keepdims=True) for expert in range(8)]
    routed = sum(weight * mlp(latent, f"experts.{e}") for e, weight in enumerate(weights))
    return routed @ matrix("fc2_latent_proj").T + mlp(x, "shared_experts")


def expected_once_loaded(name):
    """As `expected_of`. transformers ran FP8 matrices in float32, and we hold them in bfloat16."""
    layer, expected = expected_of(name)
    return layer, expected | ({"out": nemotron(expected["x"])} if name == NEMOTRON else {})
