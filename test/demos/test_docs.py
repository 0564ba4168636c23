"""Runs the `python` blocks of each page in order, in a process of their own. Fence a mere fragment as `py`."""

import importlib
import re

import pytest
from support import PROJECT_ROOT
from support.isolation import run_isolated
from support.snippets import python_blocks, run_script

PAGES = [*PROJECT_ROOT.glob("*.md"), *sorted(PROJECT_ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(PROJECT_ROOT))


def run_page(text, folder):
    script = folder / "page.py"
    script.write_text(python_blocks(text))
    run_isolated(run_script, script)


@pytest.mark.subprocess
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_python_blocks_run(page, tmp_path):
    run_page(page.read_text(), tmp_path)


@pytest.mark.subprocess
def test_a_broken_block_is_reported_at_its_line(tmp_path):
    with pytest.raises(AssertionError, match=r'(?s)page\.py", line 7.*ZeroDivisionError'):
        run_page("Text\n```python\nzero = 0\n```\n- An item\n  ```python\n  1 / zero\n  ```\n", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", ["mylib", "mylib.ops", "mylib.compat", "mylib.onnx", "mylib.layers"])
def test_the_api_index_lists_every_public_name(package):
    section = (PROJECT_ROOT / "docs/api.md").read_text().partition(f"## `{package}`\n")[2].partition("\n## ")[0]
    first_column = "".join(re.findall(r"(?m)^\|[^|]*", section))
    listed, public = set(re.findall(r"`(\w+)`", first_column)), importlib.import_module(package)
    assert set(public.__all__) - listed == set()
    assert [name for name in listed if not hasattr(public, name)] == []
