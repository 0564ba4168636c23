"""Usage: python -m support.sanitized PYTHON_ARGUMENT...

Runs Python on the library of `python -m buildtools --sanitize`, once for each instruction set that this CPU has.
"""

import os
import shlex
import subprocess
import sys

import torch

from support import PROJECT_ROOT

X86_SETS = ["DEFAULT", "AVX2", "AVX512"]


def runtime(name: str) -> str:
    command = [*shlex.split(os.environ.get("CXX", "c++")), f"-print-file-name={name}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def sanitizer_environment() -> dict[str, str]:
    return os.environ | {
        "MYLIB_LIBRARY": str(PROJECT_ROOT / "build/sanitize/libmylib.so"),
        # Python is not instrumented, so ASan must be loaded first, and must find the C++ runtime's `throw` then.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # Python and torch free little at exit; the process tests look for leaks instead.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=64"
        ":max_allocation_size_mb=3072:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def main() -> int:
    widest = torch.backends.cpu.get_cpu_capability()
    failed = []
    for name in X86_SETS[: X86_SETS.index(widest) + 1] if widest in X86_SETS else ["DEFAULT"]:
        print(f"Under ASan and UBSan, with ATEN_CPU_CAPABILITY={name.lower()}", flush=True)
        environment = sanitizer_environment() | {"ATEN_CPU_CAPABILITY": name.lower()}
        if subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode:
            failed.append(name.lower())
    print(f"Failed on: {', '.join(failed)}" if failed else "No report and no failure")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
