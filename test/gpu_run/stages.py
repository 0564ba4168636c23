"""Which jobs a stage has, and how its time is divided. This process never imports torch."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from gpu_run.runner import PASSED, Job, Runner, command_job

SANITIZERS = ("memcheck", "racecheck", "synccheck")
SHARE_FOR_TESTS = 0.45  # of the time after the build; the benchmarks have the rest, and what the tests leave
SECONDS_FOR_THE_TABLE = 10
# Jobs are forked from a process that has these already: each would spend seconds importing them.
PRELOADED = ["torch", "torchvision", "pytest", "mylib"]


def build_job(options) -> Job:
    if options.emulator:
        os.environ["PATH"] = os.pathsep.join([str(Path("test/emulator/bin").resolve()), *os.get_exec_path()])
    if options.library:
        program = "import mylib; assert mylib.has_cuda_kernels(), 'the library was built without CUDA'"
        return command_job("prebuilt", sys.executable, "-c", program)
    if options.emulator:
        os.environ["MYLIB_LIBRARY"] = str(Path("build/cuda-host/emulator/libmylib.so").resolve())
        return command_job("emulator", sys.executable, "test/emulator/build.py", "emulator")
    os.environ |= {"FORCE_CUDA": "1", "NVCC_FLAGS": f"-lineinfo {os.environ.get('NVCC_FLAGS', '')}"}
    os.environ["TORCH_CUDA_ARCH_LIST"] = "native"  # an image's own list is often long
    return command_job("nvcc", sys.executable, "-m", "buildtools")


def take_inventory(runner: Runner, options, deadline: float) -> dict | None:
    """If this torch cannot use the GPU after a fork, jobs start afresh instead."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.NamedTemporaryFile() as file:
        for runner.start_method in ("forkserver", "spawn"):
            arguments = (file.name, options.only, options.emulator)
            job = Job(f"inventory, by {runner.start_method}", "gpu_run.jobs:write_inventory", arguments)
            runner.verdicts.clear()
            if runner.run("build", [job], deadline) == [PASSED]:
                return json.load(file)
    return None


def check(runner: Runner, inventory: dict, options, deadline: float) -> None:
    tests = [Job(name, "gpu_run.jobs:test_operator", (name, options.emulator)) for name in inventory["operators"]]
    tests += [Job(path, "gpu_run.jobs:test_file", (path, options.emulator)) for path in inventory["test_files"]]
    now = time.monotonic()
    runner.run("tests", tests, now + SHARE_FOR_TESTS * (deadline - now), options.jobs, overdraft=2)

    results = runner.folder / "benchmarks.jsonl"
    results.write_text("")
    timings = [
        Job(group, "gpu_run.timings:time_cases", (cases, results, options.emulator))
        for group, cases in inventory["benchmarks"].items()
    ]
    runner.run("benchmarks", timings, deadline - SECONDS_FOR_THE_TABLE, overdraft=5)  # one at a time, to have the GPU
    runner.run("benchmarks", [Job("table", "gpu_run.timings:write_table", (results, inventory["machine"]))], deadline)


def sanitize(runner: Runner, inventory: dict, options, deadline: float) -> None:
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that memcheck knows where each tensor ends
    smoke = [sys.executable, "test/portability/smoke.py", "--device", "emulator" if options.emulator else "cuda"]
    jobs = [
        command_job(
            f"{tool} {name}",
            *["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=mylib"],
            *["--require-cuda-init", "no", "--print-limit", "20", *smoke, "--samples", "8", "--operator", name],
        )
        for tool in SANITIZERS
        for name in inventory["with_kernels"]
    ]
    runner.run("sanitizers", jobs, deadline, options.jobs, overdraft=2)


def run(options) -> bool:
    deadline, runner = time.monotonic() + options.seconds, Runner(options.folder)
    os.environ |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that asks for a GPU would spoil it for forks
    runner.note(f"{options.stage}, {time.ctime()}")
    is_built = runner.run("build", [build_job(options)], deadline) == [PASSED]
    if not is_built or (inventory := take_inventory(runner, options, deadline)) is None:
        runner.note(f"Nothing could be run: see {runner.folder / 'build.log'}")
        return False
    runner.note(inventory["machine"])
    {"check": check, "sanitize": sanitize}[options.stage](runner, inventory, options, deadline)
    runner.note(", ".join(f"{runner.verdicts.count(kind)} {kind}" for kind in sorted(set(runner.verdicts))))
    return runner.all_passed()
