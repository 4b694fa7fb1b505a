import paddle
import pytest
from hypothesis import settings
from tensors import GPU

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(GPU is None, reason="no GPU that Paddle can use")


def pytest_report_header():
    return f"Paddle {paddle.__version__}; devices: cpu, {GPU or 'no GPU'}"


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=needs_gpu)])
def each_device(request):
    return GPU if request.param == "gpu" else "cpu"


@pytest.fixture
def device(each_device):
    """Runs the test on the CPU and on the GPU, as Paddle's current device."""
    paddle.set_device(each_device)
    return each_device


@pytest.fixture
def gpu():
    if GPU is None:
        pytest.skip("no GPU that Paddle can use")
    paddle.set_device(GPU)
    return GPU


@pytest.fixture
def cpu():
    paddle.set_device("cpu")
