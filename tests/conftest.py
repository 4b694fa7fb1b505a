import os
import sys
from pathlib import Path

# Not in pyproject.toml, so that a copy of tests/ runs anywhere. tests/ itself, which pytest
# put on the path, comes off it: its folders would pass for packages (`packaging`, `distributed`).
TESTS = Path(__file__).parent
sys.path[:] = [str(TESTS / "support"), *(path for path in sys.path if Path(path) != TESTS)]

# In milliseconds. By default Paddle waits ten seconds for memory before it raises.
os.environ.setdefault("FLAGS_gpu_allocator_retry_time", "1")

import paddle
import pytest
from hypothesis import settings
from launches import Launches
from tensors import GPU
from w4a8_devices import skip_without_w4a8

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(GPU is None, reason="no GPU that Paddle can use")


def pytest_report_header():
    return f"Paddle {paddle.__version__}; devices: cpu, {GPU or 'no GPU'}"


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: over 2^31 elements; runs only under -m huge")


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and "huge" not in item.config.option.markexpr:
        pytest.skip("takes most of an 80 GB GPU: select it with -m huge")


def pytest_generate_tests(metafunc):
    """Small problems go to the decode kernel, so a module may ask for the prefill one too.

    With BOTH_KERNELS_FORCED it also has the decode kernel take problems that are not small.
    """
    if "each_device" in metafunc.fixturenames:
        forced = ["gpu-prefill"] if getattr(metafunc.module, "EACH_KERNEL", False) else []
        if getattr(metafunc.module, "BOTH_KERNELS_FORCED", False):
            forced = ["gpu-decode", "gpu-prefill"]
        gpus = [pytest.param(name, marks=needs_gpu) for name in ["gpu", *forced]]
        metafunc.parametrize("each_device", ["cpu", *gpus], indirect=True, scope="module")


@pytest.fixture(scope="module")
def each_device(request):
    with pytest.MonkeyPatch.context() as patch:
        if kernel := request.param.partition("-")[2]:
            patch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel)
        yield "cpu" if request.param == "cpu" else GPU


@pytest.fixture
def device(each_device):
    """Runs the test on the CPU and on the GPU, as Paddle's current device."""
    paddle.set_device(each_device)
    return each_device


@pytest.fixture
def w4a8_device(device):
    """As `device`, but skips a GPU that lacks the kernels."""
    skip_without_w4a8()
    return device


@pytest.fixture
def widest(w4a8_device):
    """The activations' type with the most range that the device takes, and then the most bits."""
    return "float32" if w4a8_device == "cpu" else "bfloat16"


@pytest.fixture
def gpu():
    if GPU is None:
        pytest.skip("no GPU that Paddle can use")
    paddle.set_device(GPU)
    return GPU


@pytest.fixture(params=["decode", "prefill"])
def kernel(gpu, request, monkeypatch):
    """Runs the test on the GPU alone, with each GEMM kernel."""
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", request.param)


@pytest.fixture
def launches(capfd, monkeypatch):
    """Tells which kernels the heuristics chose."""
    monkeypatch.setenv("PADDLE_MOE_OPS_PRINT_CONFIGS", "1")
    monkeypatch.delenv("PADDLE_MOE_OPS_FORCE_KERNEL", raising=False)
    return Launches(capfd)


@pytest.fixture(scope="module")
def paddleformers_home(tmp_path_factory):
    """PaddleFormers makes its folders on import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PF_HOME", str(tmp_path_factory.mktemp("paddleformers")))
        yield


@pytest.fixture
def cpu():
    paddle.set_device("cpu")
