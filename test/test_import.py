import json
import os
import subprocess
import sys

import pytest
import torch

import mylib
from mylib._library import library_path


def import_error(library):
    result = subprocess.run(
        [sys.executable, "-c", "import mylib"],
        env={**os.environ, "MYLIB_LIBRARY": str(library)},
        cwd=os.path.dirname(mylib.__path__[0]),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("built_for", "content", "cause"),
    [
        (None, None, "is not built"),
        ("2.3.0", b"", "was built for torch 2.3.0"),
        (str(torch.__version__), b"not a library", "could not load"),
    ],
)
def test_an_unusable_library_names_the_cause_and_the_cure(tmp_path, built_for, content, cause):
    library = tmp_path / library_path.name
    if built_for:
        library.write_bytes(content)
        (tmp_path / "_build_info.json").write_text(json.dumps({"torch": built_for, "cuda": None}))
    message = import_error(library)
    assert message.startswith("ImportError") and cause in message and "python -m buildtools" in message


def test_the_instruction_set_follows_torch():
    expected = torch.backends.cpu.get_cpu_capability()
    assert mylib.instruction_set() in ([expected] if expected.startswith("AVX") else ["baseline", "NEON"])
