import json
import os
import subprocess
import sys

import pytest
import torch

import mylib
from mylib.__main__ import main
from mylib._library import build_info, library_path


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
    ("content", "cause"),
    [
        (None, "is not built"),
        (b"", "does not say which torch"),
        (b"mylib was built for torch 2.3.0\0", "was built for torch 2.3.0"),
        (f"mylib was built for torch {torch.__version__}\0".encode(), "could not load"),
    ],
)
def test_an_unusable_library_names_the_cause_and_the_cure(tmp_path, content, cause):
    library = tmp_path / library_path.name
    if content is not None:
        library.write_bytes(content)
        (tmp_path / "_build_info.json").write_text(json.dumps({"torch": str(torch.__version__), "cuda": None}))
    message = import_error(library)
    assert message.startswith("ImportError") and cause in message and "python -m buildtools" in message


def test_the_instruction_set_follows_torch():
    expected = torch.backends.cpu.get_cpu_capability()
    assert mylib.instruction_set() in ([expected] if expected.startswith("AVX") else ["baseline", "NEON"])


def test_the_report_lists_every_operator_with_its_backward_and_keys(capsys):
    assert main([]) == 0
    text = capsys.readouterr().out
    assert str(torch.__version__) in text and mylib.instruction_set() in text
    rows = {name: rest for name, *rest in map(str.split, text.split("Dispatch keys\n")[1].splitlines())}
    assert set(rows) == {name for name in mylib.ops.__all__ if name.islower()}
    assert [rows[name][0] for name in ("nms", "roi_pool", "reduce_min")] == [
        "-",
        "_roi_pool_backward",
        "_reduce_backward",
    ]
    assert {"CPU", "Meta", "Autograd", "AutocastCPU"} <= set(rows["roi_align"])
    assert ("CUDA" in rows["roi_align"]) == bool(build_info["cuda"])
