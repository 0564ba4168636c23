"""mylib inside other people's programs: threads, forks, distributed training and long runs."""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from records import all_records, assert_identical
from support import PROJECT_ROOT, processes
from support.isolation import run_isolated

needs_glibc = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")

# One benchmark for each family of threaded kernels.
THREADED = [
    "roi_align/mask-head",
    "roi_align/train",
    "roi_pool/train",
    "ps_roi_align/rfcn",
    "ps_roi_pool/rfcn",
    "deform_conv2d/depthwise",
    "deform_conv2d/train",
    "reduce_max/short-rows",
    "multiclass_nms/8k-80",
    "ms_deform_attn/decoder",
]


def test_python_threads_call_every_operator_at_once():
    calls = [(record, record.arguments(seed, size="large")) for record in all_records().values() for seed in (0, 1)]

    def call(record, arguments):
        return record.with_gradients(record.function, arguments)

    with ThreadPoolExecutor(4) as pool:
        for record, arguments in calls:
            expected = call(record, arguments)
            for future in [pool.submit(call, record, arguments) for _ in range(4)]:
                assert_identical(future.result(), expected, record.name)


@pytest.mark.subprocess
def test_forked_dataloader_workers_call_every_operator():
    assert run_isolated(processes.check_forked_workers) == len(all_records())


@pytest.mark.subprocess
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forked_pool_does_not_wait_for_its_parents_threads(when):
    command = [sys.executable, PROJECT_ROOT / "test/support/forked_pool.py", when]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(PROJECT_ROOT)}, check=True)


@pytest.mark.subprocess
@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_distributed_training_where_one_process_has_no_boxes(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(run_isolated, processes.distributed_gradients, r, str(tmp_path / "store")) for r in (0, 1)]
    model = processes.Head()
    (sum(model(*processes.head_inputs(rank)) for rank in (0, 1)) / 2).backward()
    for rank in ranks:
        for gradient, parameter in zip(rank.result(), model.parameters(), strict=True):
            assert parameter.grad.any()
            torch.testing.assert_close(torch.tensor(gradient), parameter.grad.flatten())


@needs_glibc
@pytest.mark.subprocess
def test_memory_stays_flat_over_ten_thousand_calls_of_each_operator():
    growth = run_isolated(processes.growth_over_calls, 10_000)
    assert {name: size for name, size in growth.items() if size > 80_000} == {}  # malloc's least block is 32 bytes


@needs_glibc
@pytest.mark.subprocess
def test_scratch_of_a_huge_call_is_not_kept():
    kept = run_isolated(processes.kept_after_a_huge_call, [*THREADED, "nms/50k-aerial", "batched_nms/20k-80"])
    assert {name: size for name, size in kept.items() if size > 100_000} == {}


@pytest.mark.subprocess
def test_kernels_use_torchs_threads():
    script = f"""
import json
from support.processes import share_of_other_threads
print(json.dumps({{name: [share_of_other_threads(name, threads) for threads in (1, 4)] for name in {THREADED}}}))
"""
    search = os.pathsep.join([str(PROJECT_ROOT), str(PROJECT_ROOT / "test")])
    environment = os.environ | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": search}
    output = subprocess.run([sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE).stdout
    for name, (alone, with_helpers) in json.loads(output).items():
        assert alone < 0.02 and with_helpers > 0.15, name
