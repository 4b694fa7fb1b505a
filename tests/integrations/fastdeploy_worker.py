"""Loads a model as a FastDeploy worker does, with its own configs, model classes and loaders.

What needs a CUDA build of Paddle or other processes is stood in for. An all-reduce does nothing, so
a rank's result is its part of the sum.
"""

import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import fastdeploy_import  # noqa: F401

# isort: split
import numpy as np
import paddle
import reference
from fastdeploy import config
from fastdeploy.model_executor import utils
from fastdeploy.model_executor.layers import activation, linear, quantization
from fastdeploy.model_executor.layers.quantization import fp8_utils
from fastdeploy.model_executor.model_loader import DefaultModelLoaderV1, get_model_loader
from fastdeploy.platforms import current_platform
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import mp_layers
from tensors import floats, tensor


def _dtype_of(x):
    return str(x.dtype).removeprefix("paddle.")


def _silu_and_mul(_, x):
    return tensor(reference.activate("silu", *np.split(floats(x), 2, -1)), _dtype_of(x))


def _float_linear(_, layer, x):
    bias = floats(layer.bias) if layer.with_bias else 0
    return tensor(floats(x) @ floats(layer.weight) + bias, _dtype_of(x))


def _add(x, y, add=paddle.Tensor.__add__):
    if x.dtype != paddle.bfloat16 or not paddle.is_tensor(y):
        return add(x, y)
    return tensor(floats(x) + floats(y), "bfloat16")


# Paddle's CPU build has no bfloat16 kernel for these.
activation.SiluAndMul.forward_cuda = _silu_and_mul
linear.UnquantizedLinearMethod.apply = _float_linear
paddle.Tensor.__add__ = _add

type(current_platform).is_cuda = lambda _: True
paddle.device.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
paddle.Tensor.cuda = lambda self: self._copy_to(paddle.framework._current_expected_place(), True)
fp8_utils.deep_gemm = Mock()  # importing FastDeploy's own methods asks for it
utils._support_new_h2d = False
utils.is_paddle_support_v1_loader = lambda: True
DefaultModelLoaderV1.clean_memory_fragments = lambda _: None
config.get_host_ip = lambda: "127.0.0.1"
config.PretrainedConfig = SimpleNamespace(
    get_config_dict=lambda folder: (json.loads(Path(folder, "config.json").read_text()), {}),
    from_dict=lambda values: SimpleNamespace(**values),
)
paddle.distributed.all_reduce = lambda *_, **__: None
mp_layers.get_rng_state_tracker = lambda: SimpleNamespace(rng_state=nullcontext)
fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()


def configure(folder, flag=None, *, tp=1, ep=1, rank=0, **flags):
    """`flag` is `--quantization`, and `flags` are other options of the command line."""
    flags = {
        "model": str(folder),
        "quantization": {"quantization": flag} if isinstance(flag, str) else flag,
        "max_model_len": 128,
        "moe_gate_fp32": True,  # so that the experts chosen are the reference's
        "load_choices": "default_v1",
        "dynamic_load_weight": False,
        "tensor_parallel_size": tp,
        "tensor_parallel_rank": rank % tp,
        "data_parallel_size": ep,
        "enable_expert_parallel": ep > 1,
        "expert_parallel_rank": rank % ep,
    } | flags
    paddle.set_default_dtype("bfloat16")
    model = config.ModelConfig(flags)
    parallel = config.ParallelConfig(flags)
    parallel.tp_group = SimpleNamespace(nranks=tp, world_size=tp, rank=rank % tp)
    parallel.ep_group = SimpleNamespace(nranks=ep, world_size=ep, rank=rank % ep)
    experts = getattr(model, "num_local_experts", None) or model.moe_num_experts
    experts = experts[0] if isinstance(experts, list) else experts  # those for text
    parallel.num_experts_per_rank = experts // ep if ep > 1 else None
    parallel.num_experts_start_offset = rank * parallel.num_experts_per_rank if ep > 1 else 0
    fleet.fleet._hcg = topology._HYBRID_PARALLEL_GROUP = SimpleNamespace(
        get_model_parallel_rank=lambda: rank % tp,
        get_model_parallel_world_size=lambda: tp,
        get_model_parallel_group=lambda: parallel.tp_group,
    )
    whole = config.FDConfig(
        model_config=model,
        quant_config=quantization.parse_quant_config(SimpleNamespace(**flags), model, False, True),
        parallel_config=parallel,
        cache_config=config.CacheConfig({}),
        load_config=config.LoadConfig(flags),
        scheduler_config=config.SchedulerConfig(flags),
        graph_opt_config=config.GraphOptimizationConfig({"use_cudagraph": False} | flags),
        speculative_config=config.SpeculativeConfig({}),
        routing_replay_config=config.RoutingReplayConfig({}),
        eplb_config=config.EPLBConfig(flags),
        ips="127.0.0.1",
        test_mode=True,
    )
    if not utils.v1_loader_support(whole):
        whole.load_config.load_choices = "default"
    return whole


def build(whole):
    return get_model_loader(whole.load_config).load_model(whole)


def load(folder, flag=None, **options):
    return build(configure(folder, flag, **options))
