"""`pytest -p emulator.plugin` sends the tests that take a `device` through the CUDA kernels, and skips the rest."""

import pytest

import emulator


def pytest_collection_modifyitems(items):
    if not emulator.is_loaded():
        raise pytest.UsageError("MYLIB_LIBRARY must name the emulator's library: see docs/cuda.md")
    items[:] = [item for item in items if "device" in item.fixturenames or item.path.parent.name == "emulator"]


@pytest.fixture(autouse=True)
def cuda_kernels_for_the_device(request):
    if "device" in request.fixturenames:
        with emulator.cuda_kernels():
            yield
    else:
        yield
