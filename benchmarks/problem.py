"""The cells of the benchmark: shapes, random weights and routing, and the float32 reference."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DEVICE = "cuda"
BF16, FP8, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# For W4A4, one for all experts as ModelOpt writes them: about the largest input, over 6 * 448.
UP_INPUT_SCALE, DOWN_INPUT_SCALE = 5 / 2688, 20 / 2688


class Shape(NamedTuple):
    experts: int
    topk: int
    hidden: int
    intermediate: int


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "dsv3-tp8": Shape(256, 8, 7168, 256),
    "dsv3-ep8": Shape(32, 8, 7168, 2048),
    "ernie-21b": Shape(64, 6, 2560, 1536),
}
MXFP4_SHAPES = {
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "dsv4-flash-tp8": Shape(256, 6, 4096, 256),
}
# Sizes alone: all run as gated SiLU experts. The largest models come as tensor-parallel shards.
MODELS = {
    "qwen3-30b-tp8": Shape(128, 8, 2048, 768 // 8),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-235b-tp8": Shape(128, 8, 4096, 1536 // 8),
    "qwen3.5-122b-tp2": Shape(256, 8, 3072, 1024 // 2),
    "qwen3.5-397b-tp8": Shape(512, 10, 4096, 1024 // 8),
    "qwen3.6-35b": Shape(256, 8, 2048, 512),
    "dsv4-flash-tp4": Shape(256, 6, 4096, 2048 // 4),
    "kimi-k2.5-tp8": Shape(384, 8, 7168, 2048 // 8),
    "glm-5-tp8": Shape(256, 8, 6144, 2048 // 8),
    "minimax-m2.5-tp4": Shape(256, 8, 3072, 1536 // 4),
    "minimax-m3-tp8": Shape(128, 4, 6144, 3072 // 8),
    "gemma-4-26b": Shape(128, 8, 2816, 704),
    "nemotron-nano": Shape(128, 6, 2688, 1856),
    "nemotron-super-tp8": Shape(512, 22, 1024, 2688 // 8),  # its experts see the latent width
}
NAMED_SHAPES = SHAPES | MXFP4_SHAPES | MODELS


class Comparison(NamedTuple):
    shapes: list[str]
    peers: dict[str, str]  # their titles, by name


# By the kind of peer. Humming has FP8 activations for MXFP4 weights only.
COMPARISONS = {
    "exact": Comparison(
        list(SHAPES),
        {
            "marlin": "Marlin",
            "hum-idx": "Humming, indexed",
            "hum-grp": "Humming, grouped",
            "torch-bf16": "PyTorch bf16",
        },
    ),
    "8-bit": Comparison(
        list(SHAPES),
        {
            "hum-mx-a8": "Humming MXFP4, indexed",
            "hum-mx-a8-grp": "Humming MXFP4, grouped",
            "torch-fp8": "PyTorch FP8",
        },
    ),
    "MXFP4": Comparison(
        list(MXFP4_SHAPES), {"hum-mx": "Humming, indexed", "hum-mx-grp": "Humming, grouped"}
    ),
}


def shape_named(name: str) -> Shape:
    """One of NAMED_SHAPES, or any other written as E,k,H,I."""
    return NAMED_SHAPES.get(name) or Shape(*map(int, name.split(",")))


def empty(*size: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(size, dtype=dtype, device=DEVICE)


@dataclass
class Weight:
    """An NVFP4 [experts, n, k] matrix as checkpoints store it."""

    codes: Tensor  # uint8 [experts, n, k / 2], even k in the low nibble
    scales: Tensor  # E4M3 [experts, n, k / 16]
    global_scale: Tensor  # float32 [experts]
    mxfp4: bool = False  # MXFP4 holds the same values, and is the format to load them from

    @property
    def size(self) -> tuple[int, int, int]:
        experts, n, half_k = self.codes.shape
        return experts, n, 2 * half_k

    def dequantize(self, expert: int) -> Tensor:
        _, n, k = self.size
        table = torch.tensor(E2M1 + tuple(-v for v in E2M1), device=DEVICE)
        packed = self.codes[expert]
        values = table[torch.stack((packed & 15, packed >> 4), dim=-1).int()].view(n, k // 16, 16)
        scales = self.scales[expert].float() * self.global_scale[expert]
        return (values * scales[..., None]).view(n, k)

    def mxfp4_scales(self) -> Tensor:
        """The E8M0 bytes, uint8 [experts, n, k / 32]."""
        scales = self.scales.float()[..., ::2] * self.global_scale[:, None, None]
        return (scales.log2().round() + 127).to(torch.uint8)


def random_weight(experts: int, n: int, k: int, mxfp4: bool = False) -> Weight:
    """With a gain near 1."""
    codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=DEVICE)
    gain = empty(experts, dtype=torch.float32).uniform_(0.75, 1.25) / (800 * k**0.5)
    if mxfp4:
        exponents = torch.randint(6, 9, (experts, n, k // 32), dtype=I32, device=DEVICE)
        scales = exponents.float().exp2().repeat_interleave(2, dim=-1)
        gain = gain.log2().ceil().exp2()
    else:
        scales = empty(experts, n, k // 16, dtype=torch.float32).uniform_(64, 448)
    return Weight(codes, scales.to(FP8), gain, mxfp4)


def random_layer(shape: Shape, mxfp4: bool = False) -> tuple[Weight, Weight]:
    """Gate above up, and down. The same in every process."""
    torch.manual_seed(0)
    gate_up = random_weight(shape.experts, 2 * shape.intermediate, shape.hidden, mxfp4)
    return gate_up, random_weight(shape.experts, shape.hidden, shape.intermediate, mxfp4)


class Batch(NamedTuple):
    x: Tensor  # bf16 [tokens, hidden]
    ids: Tensor  # int32 [tokens, topk]
    weights: Tensor  # float32 [tokens, topk]

    def rows(self, index: slice | Tensor) -> "Batch":
        return Batch(*(tensor[index] for tensor in self))


def random_batch(shape: Shape, tokens: int, skew: float = 0.0) -> Batch:
    """Seeded row by row, so that a smaller batch is a prefix of a larger one.

    An expert's popularity is log-normal with deviation `skew`; 0 routes uniformly.
    """

    def uniform(seed: int, columns: int) -> Tensor:
        return torch.rand(tokens, columns, generator=torch.Generator().manual_seed(seed))

    popularity = (
        skew * torch.randn(shape.experts, generator=torch.Generator().manual_seed(4))
    ).exp()
    ids = (uniform(1, shape.experts).log() / popularity).topk(shape.topk, dim=1).indices
    weights = uniform(2, shape.topk).softmax(dim=1)
    x = torch.special.ndtri(uniform(3, shape.hidden).to(DEVICE).clamp(1e-6, 1 - 1e-6))
    return Batch(x.to(BF16), ids.to(DEVICE, I32), weights.to(DEVICE))


def round_to_nvfp4(x: Tensor, input_scale: float) -> Tensor:
    inverse = 1 / torch.tensor(input_scale, device=DEVICE)
    blocks = x.unflatten(1, (-1, 16))
    scales = (inverse * (blocks.abs().amax(2, keepdim=True) / 6)).clamp(max=448).to(FP8).float()
    codes = torch.where(scales > 0, blocks * (inverse / scales), 0).clamp(-6, 6)
    spacing = torch.where(codes.abs() < 2, 0.5, torch.where(codes.abs() < 4, 1.0, 2.0))
    return ((codes / spacing).round() * spacing * scales).flatten(1) * input_scale


def reference(batch: Batch, gate_up: Weight, down: Weight, precision: str = "w4a16") -> Tensor:
    def project(x: Tensor, weight: Tensor, input_scale: float) -> Tensor:
        return (round_to_nvfp4(x, input_scale) if precision == "w4a4" else x) @ weight.T

    out = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in batch.ids.unique().tolist():
        rows, slots = (batch.ids == expert).nonzero(as_tuple=True)
        both = project(batch.x[rows].float(), gate_up.dequantize(expert), UP_INPUT_SCALE)
        gate, up = both.chunk(2, dim=1)
        y = project(torch.nn.functional.silu(gate) * up, down.dequantize(expert), DOWN_INPUT_SCALE)
        out[rows] += y * batch.weights[rows, slots, None]
    return out
