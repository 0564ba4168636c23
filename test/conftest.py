"""Settings and fixtures that all tests share."""

import contextlib
import os

import pytest
import torch

from mylib._library import build_info

with contextlib.suppress(ImportError):  # the contract suite needs only torch, torchvision and pytest
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")

pytest.register_assert_rewrite("records", "support")


def pytest_configure(config):
    config.addinivalue_line("markers", "inductor: compiles with Inductor, which takes seconds")
    config.addinivalue_line("markers", "subprocess: starts another Python process")
    config.addinivalue_line("markers", "cuda: runs on a GPU")
    config.addinivalue_line("filterwarnings", r"ignore:`torch\.jit\.\w+` is deprecated")
    # The tolerances assume float32 sums.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older torch refuses deterministic products without it


@pytest.fixture(scope="session", autouse=torch.__version__ < "2.10")
def full_graphs_hold_data_dependent_shapes():
    """Later releases need no setting."""
    import torch._dynamo

    torch._dynamo.config.capture_dynamic_output_shape_ops = True


def devices():
    has_gpu = build_info["cuda"] and torch.cuda.is_available()
    return ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)] if has_gpu else ["cpu"]


@pytest.fixture(params=devices())
def device(request):
    """The device axis: the CPU, and CUDA whenever a GPU is present and the build has its kernels."""
    return request.param


@pytest.fixture
def on_cuda_kernels(device):
    """True on the emulator too, whose tensors are on the CPU."""
    return device != "cpu" or build_info["cuda"] == "emulator"


@pytest.fixture(autouse=True)
def seeded_on_the_usual_threads():
    """Seeds torch, and undoes a test's `torch.set_num_threads`."""
    threads = torch.get_num_threads()
    torch.default_generator.manual_seed(0)
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
