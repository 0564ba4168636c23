"""The code blocks of a Markdown page, as a script."""

import os
import runpy
import textwrap
from pathlib import Path


def python_blocks(page: str) -> str:
    """The page with all but its `python` blocks blanked, so that a traceback gives the page's line numbers."""
    lines, block = [], None
    for line in page.splitlines():
        if block is None:
            lines.append("")
            block = [] if line.strip() == "```python" else None
        elif line.strip() == "```":
            lines += [*textwrap.dedent("".join(block)).splitlines(), ""]
            block = None
        else:
            block.append(line + "\n")
    assert block is None, "a python block is not closed"
    return "\n".join(lines)


def run_script(script: Path) -> None:
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")
