"""Installs the last commit in new environments outside the checkout, and runs the README's first example in each.

The environments borrow this one's torch. Each route compiles the library, so this is `make test-install` and not CI.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
ROUTES = ("wheel", "sdist", "git")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def new_environment(folder):
    venv.create(folder, with_pip=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "torch.pth").write_text(f"{Path(torch.__file__).parent.parent}\n")
    return folder / "bin/python"


def check_wheel(path, *local_paths):
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        assert {"mylib/py.typed", "mylib/include/mylib/nms.h", "mylib/share/cmake/mylib/mylibConfig.cmake"} <= set(
            names
        )
        for name in names:
            assert not any(str(local).encode() in wheel.read(name) for local in local_paths), f"a local path in {name}"


def source_for(route, python, folder):
    if route == "git":
        return (
            f"git+{ROOT.as_uri()}@" + subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        )
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    if route == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--quiet", "-o", "dist", "clone", cwd=folder)
    else:
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "dist", "./clone", cwd=folder)
    (archive,) = (folder / "dist").iterdir()
    if route == "wheel":
        check_wheel(archive, folder, ROOT, Path(torch.__file__).parent)
    return archive


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", action="append", choices=ROUTES)
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    for route in parser.parse_args().route or ROUTES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            python = new_environment(folder / "environment")
            run(python, "-m", "pip", "install", "--quiet", source_for(route, python, folder), cwd=folder)
            run(python, "-c", f"{example}\nimport mylib\nassert mylib.__file__.startswith({name!r})", cwd=folder)
            print(f"{route}: installed, and ran the README's first example", flush=True)


if __name__ == "__main__":
    main()
