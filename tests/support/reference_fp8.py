"""FP8 decoded from its bit fields, and the stored block that has FP8 matrices."""

import numpy as np
import reference
from files import CHECKPOINTS, WEIGHTS, expected_of, read_tensors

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
