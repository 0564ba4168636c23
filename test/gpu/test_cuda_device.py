"""What only a GPU can show: streams, graph capture, waits, device guards and device-side assertions."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
import torch
from emulator import operators_with
from records import all_records, assert_identical, map_tensors
from support.calls import forward_and_backward

from mylib import _library
from mylib.ops._definition import defined_operators

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not (_library.build_info["cuda"] and torch.cuda.is_available()), reason="needs a GPU"),
]
THROUGH_THE_CPU = operators_with("CPU") - operators_with("CUDA") - {f"mylib::{name}" for name in defined_operators()}
FIXED_SHAPE = [
    name
    for name, record in all_records().items()
    if not record.data_dependent_shape and f"mylib::{name}" not in THROUGH_THE_CPU
]


@contextlib.contextmanager
def determinism(enabled):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", all_records())
def test_large_samples_match_the_cpu(name, deterministic):
    record = all_records()[name]
    for seed in range(4):
        on_cpu, on_gpu = (record.arguments(seed, torch.float64, device, "large") for device in ("cpu", "cuda"))
        with determinism(deterministic):
            actual = record.with_gradients(record.function, on_gpu)
        record.assert_matches(actual, record.with_gradients(record.function, on_cpu), on_cpu, f"seed {seed}")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("images", "side"), [(2, 150), (7, 70)], ids=["parts of an image", "several images"])
def test_deform_conv2d_in_several_slabs_matches_the_cpu(images, side, layout, deterministic):
    """The records' samples fit one workspace on a GPU, so only these make cuBLAS write to a part of the output."""
    record, normal = all_records()["deform_conv2d"], functools.partial(torch.randn, dtype=torch.float64)
    on_cpu = {
        "input": normal(images, 128, side, side).contiguous(memory_format=layout),
        "offset": normal(images, 18, side, side),
        "weight": normal(6, 64, 3, 3),
        "bias": normal(6),
        "padding": (1, 1),
        "mask": normal(images, 9, side, side),
    }
    with determinism(deterministic):
        actual = record.with_gradients(record.function, map_tensors(torch.Tensor.cuda, on_cpu))
    record.assert_matches(actual, record.with_gradients(record.function, on_cpu), on_cpu)


@pytest.mark.parametrize("name", all_records())
def test_repeats_bit_for_bit_when_deterministic(name):
    record = all_records()[name]
    arguments = record.arguments(device="cuda", size="large")
    with determinism(True):
        first = forward_and_backward(record, record.function, arguments)
        for _ in range(5):
            assert_identical(forward_and_backward(record, record.function, arguments), first)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", FIXED_SHAPE)
def test_replays_from_a_graph(name, deterministic):
    """Capture fails if an operator waits for the device, and misses a kernel that is not on the current stream."""
    record = all_records()[name]
    arguments, graph = record.arguments(device="cuda"), torch.cuda.CUDAGraph()
    with determinism(deterministic):
        forward_and_backward(record, record.function, arguments)
        with torch.cuda.graph(graph):
            captured = forward_and_backward(record, record.function, arguments)
        map_tensors(lambda tensor: tensor.mul_(0.5), arguments, record.data)
        graph.replay()
        record.assert_matches(captured, forward_and_backward(record, record.function, arguments), arguments)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", all_records())
def test_runs_on_a_device_that_is_not_current(name):
    record = all_records()[name]
    arguments = record.arguments(device="cuda:1")
    record.assert_matches(record.with_gradients(record.function, arguments), record.expected(arguments), arguments)
    assert torch.cuda.current_device() == 0


def test_a_bad_image_index_asserts_on_the_device():
    program = (
        "import torch, mylib; rois = torch.tensor([[0., 0, 0, 2, 2], [2, 0, 0, 2, 2]]).cuda(); "
        "mylib.ops.roi_align(torch.ones(2, 1, 4, 4).cuda(), rois, 2); torch.cuda.synchronize()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert "device-side assert" in child.stderr
    assert "row 1" in child.stdout + child.stderr
