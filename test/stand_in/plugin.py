"""`pytest -p stand_in.plugin` sends the tests that take a `device` through the CUDA kernels, and skips the rest."""

import pytest

import stand_in


def pytest_collection_modifyitems(items):
    if not stand_in.is_loaded():
        raise pytest.UsageError("MYLIB_LIBRARY must name the stand-in's library: see docs/cuda.md")
    items[:] = [item for item in items if "device" in item.fixturenames or item.path.parent.name == "stand_in"]


@pytest.fixture(autouse=True)
def cuda_kernels_for_the_device(request):
    if "device" in request.fixturenames:
        with stand_in.cuda_kernels():
            yield
    else:
        yield
