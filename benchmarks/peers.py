"""The fastest other FP4 and FP8 MoEs on Hopper, each in the pipeline that vLLM builds around it."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import triton
import triton.language as tl
from problem import BF16, DEVICE, FP8, I32, Batch, Shape, Weight, empty
from timing import time_torch
from torch import Tensor

Step = Callable[[], object]


class Plan(NamedTuple):
    steps: list[Step]
    out: Tensor


class Aligned:
    """Routes sorted by expert and padded to whole blocks, for GEMMs that gather their rows."""

    def __init__(self, ids: Tensor, experts: int, block: int) -> None:
        capacity = min(ids.numel() + experts * (block - 1), ids.numel() * block)
        self.rows = empty(capacity, dtype=I32)
        self.experts = empty(-(-capacity // block), dtype=I32)
        self.count = empty(1, dtype=I32)
        op = torch.ops._moe_C.moe_align_block_size
        self.step = partial(op, ids, experts, block, self.rows, self.experts, self.count, None)


class Permuted:
    """Rows of `x` copied into expert order, for contiguous grouped GEMMs."""

    def __init__(self, x: Tensor, ids: Tensor, experts: int) -> None:
        ops = torch.ops._moe_C
        routes, self.topk = ids.numel(), ids.size(1)
        self.x = empty(routes, x.size(1), dtype=x.dtype)
        self.offsets = empty(experts + 1, dtype=torch.int64)
        self.destination = torch.empty_like(ids)
        self.source = empty(routes, dtype=I32)
        route_ids = torch.arange(routes, dtype=I32, device=DEVICE).view_as(ids)
        sort_space = empty(ops.moe_permute_sort_workspace_size(routes, experts), dtype=torch.int8)
        scratch = [torch.empty_like(ids) for _ in range(3)]
        inputs = (x, ids, route_ids, None, experts, experts, self.topk)
        outputs = (self.x, self.offsets, self.destination, self.source)
        self.step = partial(ops.moe_permute_with_scratch, *inputs, *outputs, sort_space, *scratch)

    def combine(self, y: Tensor, weights: Tensor, out: Tensor) -> None:
        torch.ops._moe_C.moe_unpermute(
            y, weights, self.destination.view(-1), self.offsets, self.topk, out
        )


@triton.jit
def weighted_sum_kernel(
    y, weights, out, TOPK: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOPK):
        route = token * TOPK + slot
        total += tl.load(weights + route) * tl.load(y + route * HIDDEN + columns, inside).to(
            tl.float32
        )
    tl.store(out + token * HIDDEN + columns, total.to(tl.bfloat16), inside)


def weighted_sum(y: Tensor, weights: Tensor, out: Tensor) -> None:
    tokens, hidden = out.shape
    weighted_sum_kernel[tokens, triton.cdiv(hidden, 1024)](
        y, weights, out, weights.size(1), hidden, 1024
    )


class Peer:
    """One implementation, holding one layer's weights in its own layout."""

    shape: Shape

    def compile_jobs(self, tokens: int) -> list[Callable[[], object]]:
        return []

    def plan(self, batch: Batch) -> Plan:
        raise NotImplementedError

    def measure(self, batch: Batch) -> tuple[float, Tensor]:
        """Microseconds, and what the last timed replay computed."""
        plan = self.plan(batch)

        def work() -> None:
            for step in plan.steps:
                step()

        work()
        plan.out.fill_(float("nan"))
        return time_torch(work), plan.out


class Marlin(Peer):
    """vLLM's Marlin MoE (W4A16), with the block size and reduction mode that vLLM picks."""

    E2M1_TYPE_ID = 2 | 1 << 8 | 1 << 16 | 1 << 49  # exponent bits, mantissa bits, signed, finite

    def __init__(self, shape: Shape, gate_up: Weight, down: Weight) -> None:
        self.shape = shape
        self.layers = [self.repack(gate_up), self.repack(down)]
        sms = torch.cuda.get_device_properties(0).multi_processor_count
        self.locks = empty(4 * sms, dtype=I32).zero_()

    @staticmethod
    def repack(weight: Weight) -> tuple[Tensor, Tensor, Tensor]:
        experts, n, k = weight.size
        repack, no_order = torch.ops._C.gptq_marlin_repack, empty(0, dtype=I32)
        codes = [repack(c.view(I32).T.contiguous(), no_order, k, n, 4, False) for c in weight.codes]
        # Scales are k-major, shuffled within each 64 columns, and stored as the unsigned E5M3
        # form of 128 * scale. The kernel leaves a factor of 2^-119 to the global scale.
        scales = (weight.scales.half() * 128).transpose(1, 2).reshape(-1, 8, 8).transpose(1, 2)
        scales = scales.reshape(-1, 2, 2).transpose(1, 2).reshape(experts, k // 16, n)
        e5m3 = (scales.view(torch.int16) >> 7).to(torch.uint8).view(FP8)
        return torch.stack(codes), e5m3, weight.global_scale * 2.0**119

    def plan(self, batch: Batch) -> Plan:
        experts, topk, hidden, inter = self.shape
        routes = batch.ids.numel()
        block = next((b for b in (8, 16, 32, 48) if routes / experts / b < 0.9), 64)
        aligned = Aligned(batch.ids, experts, block)
        wide, act, y = empty(routes, 2 * inter), empty(routes, inter), empty(routes, hidden)
        out = torch.empty_like(batch.x)

        def gemm(layer: int, a: Tensor, c: Tensor) -> Step:
            codes, scales, global_scale = self.layers[layer]
            tensors = (a, c, codes, None, scales, None, global_scale, None, None, None, self.locks)
            routing = (aligned.rows, aligned.experts, aligned.count, batch.weights, block)
            fan_out, weigh = (1, True) if layer else (topk, False)
            problem = (self.E2M1_TYPE_ID, a.size(0), c.size(1), a.size(1))
            mode = (True, False, True, False, -1, -1, -1)  # full k, float32 reduce, automatic tiles
            op = torch.ops._moe_C.moe_wna16_marlin_gemm
            return partial(op, *tensors, *routing, fan_out, weigh, *problem, *mode)

        steps = [
            aligned.step,
            gemm(0, batch.x, wide),
            partial(torch.ops._C.silu_and_mul, act, wide),
            gemm(1, act, y),
            partial(torch.ops._moe_C.moe_sum, y.view(-1, topk, hidden), out, None, None),
        ]
        return Plan(steps, out)


class Humming(Peer):
    """Humming with its own heuristics, in the two pipelines that vLLM builds around it.

    It cannot pair scales for 16 weights with FP8 activations, so `a8` needs MXFP4.
    """

    SWIGLU: ClassVar = {
        "activation_type": "binary_split",
        "activation_impl": "__fdividef(a * b, 1.f + __expf(-a))",
    }

    def __init__(
        self, shape: Shape, gate_up: Weight, down: Weight, layout: str, a8: bool = False
    ) -> None:
        from humming.ops import get_stream_k_locks_numel
        from humming.utils.nvrtc import get_nvrtc_library_path

        try:
            get_nvrtc_library_path()
        except RuntimeError:
            print("NVRTC not found: compiling with nvcc")
            os.environ["HUMMING_COMPILER"] = "nvcc"
        self.shape, self.layout, self.a8 = shape, layout, a8
        self.compute = json.dumps(
            {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": layout}
        )
        self.layers = [self.repack(gate_up), self.repack(down)]
        self.locks = empty(get_stream_k_locks_numel(0), dtype=I32).zero_()

    def repack(self, weight: Weight) -> tuple[Any, dict[str, Tensor]]:
        from humming.schema import HummingInputSchema, HummingWeightSchema
        from humming.transform import prepare_and_transform_humming_tensors

        experts, n, k = weight.size
        tensors = {"weight": weight.codes.view(I32)}
        if weight.mxfp4:
            tensors["weight_scale"] = weight.mxfp4_scales().view(torch.float8_e8m0fnu)
            scaling = {"bs_dtype": "float8e8m0", "weight_scale_group_size": 32}
        else:
            tensors |= {"weight_scale": weight.scales, "weight_scale_2": weight.global_scale}
            scaling = {
                "bs_dtype": "float8e4m3",
                "weight_scale_group_size": 16,
                "weight_scale_2_type": "tensor",
            }
        config, packed = prepare_and_transform_humming_tensors(
            tensors,
            shape_n=n,
            shape_k=k,
            weight_schema=HummingWeightSchema(b_dtype="float4e2m1", **scaling),
            input_schema=HummingInputSchema(a_dtype="float8e4m3" if self.a8 else "bfloat16"),
            num_experts=experts,
            # Only its tiles are padded: inputs and outputs keep their sizes, so up follows gate.
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=BF16,
        )
        return config, packed

    def tunings(self, tokens: int) -> list[dict[str, Any]]:
        from humming.tune import get_heuristics_config

        routes = tokens * self.shape.topk
        return [
            get_heuristics_config(config, routes, gemm_type=self.layout)
            for config, _ in self.layers
        ]

    def compile_jobs(self, tokens: int) -> list[Callable[[], object]]:
        from humming.kernel.humming import HummingKernel

        return [
            partial(
                HummingKernel.prepare_kernels, config.to_str(), self.compute, json.dumps(tuning), 0
            )
            for (config, _), tuning in zip(self.layers, self.tunings(tokens), strict=True)
        ]

    def plan(self, batch: Batch) -> Plan:
        from humming.forward import humming_forward, may_process_input

        experts, topk, hidden, inter = self.shape
        routes = batch.ids.numel()
        tunings = self.tunings(len(batch.x))
        wide, y, out = empty(routes, 2 * inter), empty(routes, hidden), torch.empty_like(batch.x)
        routing: list[dict[str, Any]]
        if self.layout == "indexed":
            blocks = [tuning["block_shape"][0] for tuning in tunings]
            aligned = {block: Aligned(batch.ids, experts, block) for block in blocks}
            x, steps = batch.x, [a.step for a in aligned.values()]
            routing = [
                {
                    "sorted_ids": a.rows,
                    "expert_ids": a.experts,
                    "num_tokens_padded": a.count,
                    "top_k": fan_out,
                }
                for a, fan_out in zip((aligned[block] for block in blocks), (topk, 1), strict=True)
            ]
            combine = partial(weighted_sum, y, batch.weights, out)
        else:
            permuted = Permuted(batch.x, batch.ids, experts)
            x, steps = permuted.x, [permuted.step]
            routing = [{"expert_layout": permuted.offsets}] * 2
            combine = partial(permuted.combine, y, batch.weights, out)

        for layer, (a, c) in enumerate(((x, wide), (wide, y))):
            config, tensors = self.layers[layer]
            scale = empty(len(a), 1, dtype=torch.float32) if self.a8 else None
            if layer or self.a8:  # one kernel for SiLU * up and for rounding to FP8
                width, activation = (inter, self.SWIGLU) if layer else (hidden, {})
                source, a = a, empty(len(a), width, dtype=FP8 if self.a8 else BF16)
                steps.append(
                    partial(
                        may_process_input,
                        config,
                        source,
                        outputs=a,
                        token_scales=scale,
                        **activation,
                    )
                )
            gemm = partial(
                humming_forward,
                config,
                a,
                outputs=c,
                input_scale=scale,
                locks=self.locks,
                valid_shape_m=routes,
                compute_config=self.compute,
                tuning_config=json.dumps(tunings[layer]),
                **tensors,
                **routing[layer],
            )
            steps.append(gemm)
        return Plan([*steps, combine], out)


class TorchGrouped(Peer):
    """PyTorch's grouped GEMM on weights expanded ahead of time to bf16."""

    def __init__(self, shape: Shape, gate_up: Weight, down: Weight) -> None:
        self.shape = shape
        self.layers = [self.expand(gate_up), self.expand(down)]

    @staticmethod
    def expand(weight: Weight) -> Tensor:
        matrix = empty(*weight.size)
        for expert in range(len(matrix)):
            matrix[expert] = weight.dequantize(expert).to(BF16)
        return matrix.transpose(1, 2)

    def plan(self, batch: Batch) -> Plan:
        permuted = Permuted(batch.x, batch.ids, self.shape.experts)
        ends, out = empty(self.shape.experts, dtype=I32), torch.empty_like(batch.x)
        act = empty(batch.ids.numel(), self.shape.intermediate)

        def run() -> None:
            ends.copy_(permuted.offsets[1:])
            torch.ops._C.silu_and_mul(act, torch._grouped_mm(permuted.x, self.layers[0], offs=ends))
            permuted.combine(torch._grouped_mm(act, self.layers[1], offs=ends), batch.weights, out)

        return Plan([permuted.step, run], out)


class TorchGroupedFP8(Peer):
    """PyTorch's grouped GEMM on weights expanded ahead of time to FP8, with a scale a row."""

    def __init__(self, shape: Shape, gate_up: Weight, down: Weight) -> None:
        self.shape = shape
        self.layers = [self.expand(gate_up), self.expand(down)]

    @staticmethod
    def expand(weight: Weight) -> tuple[Tensor, Tensor]:
        experts, n, k = weight.size
        matrix, scales = empty(experts, n, k, dtype=FP8), empty(experts, n, dtype=torch.float32)
        for expert in range(experts):
            values = weight.dequantize(expert)
            scales[expert] = values.abs().amax(dim=1) / 448
            matrix[expert] = (values / scales[expert, :, None]).to(FP8)
        return matrix.transpose(1, 2), scales

    def plan(self, batch: Batch) -> Plan:
        experts, topk, hidden, inter = self.shape
        tokens, routes = len(batch.x), batch.ids.numel()
        quantize = torch.ops._C.dynamic_per_token_scaled_fp8_quant
        x = empty(tokens, hidden, dtype=FP8)
        permuted = Permuted(x, batch.ids, experts)
        ends, out = empty(experts, dtype=I32), torch.empty_like(batch.x)
        act, act8 = empty(routes, inter), empty(routes, inter, dtype=FP8)
        x_scale, row_scale, act_scale = (
            empty(rows, dtype=torch.float32) for rows in (tokens, routes, routes)
        )

        def gemm(layer: int, a: Tensor, a_scale: Tensor) -> Tensor:
            matrix, scales = self.layers[layer]
            return torch._scaled_grouped_mm(
                a, matrix, a_scale, scales, offs=ends, out_dtype=BF16, use_fast_accum=True
            )

        def run() -> None:
            quantize(x, batch.x, x_scale.view(-1, 1), None)
            permuted.step()
            ends.copy_(permuted.offsets[1:])
            torch.index_select(x_scale, 0, permuted.source // topk, out=row_scale)
            torch.ops._C.silu_and_mul(act, gemm(0, permuted.x, row_scale))
            quantize(act8, act, act_scale.view(-1, 1), None)
            permuted.combine(gemm(1, act8, act_scale), batch.weights, out)

        return Plan([run], out)


PEERS: dict[str, Callable[[Shape, Weight, Weight], Peer]] = {
    "marlin": Marlin,
    "hum-idx": partial(Humming, layout="indexed"),
    "hum-grp": partial(Humming, layout="grouped_contiguous"),
    "torch-bf16": TorchGrouped,
    "hum-mx-a8": partial(Humming, layout="indexed", a8=True),
    "hum-mx-a8-grp": partial(Humming, layout="grouped_contiguous", a8=True),
    "torch-fp8": TorchGroupedFP8,
    "hum-mx": partial(Humming, layout="indexed"),
    "hum-mx-grp": partial(Humming, layout="grouped_contiguous"),
}
