"""mylib inside other people's programs: threads, forks, distributed training and long runs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from records import all_records, assert_identical
from support import PROJECT_ROOT, processes
from support.isolation import run_isolated
from support.memory import needs_glibc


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
