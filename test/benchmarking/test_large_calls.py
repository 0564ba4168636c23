"""The benchmarks' cases are large enough to show how kernels use threads and scratch memory."""

import json
import os
import subprocess
import sys

import pytest
from benchmarking import large_calls
from support import PROJECT_ROOT
from support.isolation import run_isolated
from support.memory import needs_glibc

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


@needs_glibc
@pytest.mark.subprocess
def test_scratch_of_a_huge_call_is_not_kept():
    kept = run_isolated(large_calls.kept_after_a_huge_call, [*THREADED, "nms/50k-aerial", "batched_nms/20k-80"])
    assert {name: size for name, size in kept.items() if size > 100_000} == {}


@pytest.mark.subprocess
def test_kernels_use_torchs_threads():
    script = f"""
import json
from benchmarking.large_calls import share_of_other_threads
print(json.dumps({{name: [share_of_other_threads(name, threads) for threads in (1, 4)] for name in {THREADED}}}))
"""
    search = os.pathsep.join([str(PROJECT_ROOT), str(PROJECT_ROOT / "test")])
    environment = os.environ | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": search}
    output = subprocess.run([sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE).stdout
    for name, (alone, with_helpers) in json.loads(output).items():
        assert alone < 0.02 and with_helpers > 0.15, name
