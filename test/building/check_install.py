"""Installs mylib by each route in a new environment outside the checkout, and runs the README's first example there.

empty    the wheel in dist/, in an environment with nothing else, where pip chooses torch
wheel    that wheel, with no compiler on the PATH, on each of its torch releases in turn; and the C++ example
rebuild  that wheel on a torch that it does not know, and `python -m mylib build` from several processes at once
sdist    of the last commit
git      the last commit's URL

The other environments borrow this one's torch where they can. Three routes compile, so this is not part of CI.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from buildtools.torch_install import require_torch

ROOT = Path(__file__).resolve().parents[2]
TORCH = require_torch()
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
MOST_WHEEL_BYTES = 100e6


class Environment:
    def __init__(self, folder: Path):
        self.folder, self.python = folder, folder / "environment/bin/python"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["XDG_CACHE_HOME"] = str(folder / "cache")
        venv.create(folder / "environment", symlinks=True)
        (self.site_packages,) = folder.glob("environment/lib/python*/site-packages")
        self.borrowed = self.site_packages / "borrowed.pth"
        self.borrowed.write_text(f"{TORCH.root.parent}\n")  # pip too

    def start(self, *command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.variables | variables, **pipes)

    def run(self, *command, status=0, **variables) -> str:
        return output_of(self.start(*command, **variables), status)

    def pip(self, *arguments):
        self.run(self.python, "-m", "pip", *arguments)

    def use_torch(self, release: str):
        """Puts that release beside mylib, in place of the one that is there."""
        folders = [self.site_packages / name for name in ("torch", "torchgen", "nvidia")]
        for folder in folders:
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder, ignore_errors=True)
        if release != TORCH.public_version:
            # NVIDIA's libraries look for each other in one folder, so none of them may be borrowed.
            self.pip("install", "--no-compile", "--ignore-installed", f"torch=={release}")
            return
        for folder in folders:
            folder.symlink_to(TORCH.root.parent / folder.name)

    def run_example(self) -> Path:
        """With nothing on the PATH. Gives the library that was loaded."""
        program = f"{EXAMPLE}\nimport mylib._library\nprint(mylib._library.library_path)"
        library = Path(self.run(self.python, "-c", program, PATH=str(self.python.parent)).splitlines()[-1])
        assert self.folder in library.parents, library
        return library

    def run_cpp_example(self, library: Path):
        prefix = self.run(self.python, "-c", "import mylib; print(mylib.cmake_prefix_path)").splitlines()[-1]
        shutil.rmtree(self.folder / "cpp", ignore_errors=True)
        self.run("cmake", "-S", ROOT / "examples/cpp", "-B", "cpp", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.run("cmake", "--build", "cpp", "--target", "call_operators")
        assert self.run(self.folder / "cpp/call_operators").startswith("kept [1, 2]\n")
        assert str(library) in self.run("ldd", "cpp/call_operators")


def output_of(process, status=0) -> str:
    output = process.communicate()[0]
    assert process.returncode == status, f"{process.args} ended with {process.returncode}:\n{output}"
    return output


def newest_wheel() -> Path:
    wheels = sorted(ROOT.glob("dist/mylib-*-py3-none-manylinux*.whl"), key=lambda path: path.stat().st_mtime)
    return wheels[-1] if wheels else sys.exit("dist/ has no wheel: run `make wheel`")


def releases_in(path: Path) -> list[str]:
    """Oldest first. Checks the wheel's contents on the way."""
    assert path.stat().st_size < MOST_WHEEL_BYTES
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        assert {"mylib/py.typed", "mylib/include/mylib/nms.h"} <= set(names)
        for name in names:
            content = wheel.read(name)
            assert not any(bytes(local) in content for local in (ROOT, TORCH.root)), f"a local path in {name}"
    releases = set(re.findall(r"mylib/lib/torch-([\d.]+)/", "\n".join(names)))
    return sorted(releases, key=lambda release: [int(part) for part in release.split(".")])


def check_empty(environment: Environment):
    environment.borrowed.unlink()
    environment.run(environment.python, "-m", "ensurepip")
    environment.pip("install", "--no-compile", newest_wheel())
    print(f"  {environment.run_example().parent.name}", flush=True)


def check_wheel(environment: Environment):
    wheel = newest_wheel()
    for position, release in enumerate(releases_in(wheel)):
        environment.use_torch(release)
        if position == 0:
            environment.run(environment.python, "-m", "pip", "install", wheel, PATH=str(environment.python.parent))
        library = environment.run_example()
        assert library.parent == max(environment.site_packages.glob(f"mylib/lib/torch-{release}*")), library
        environment.run_cpp_example(library)
        print(f"  torch {release}: {library.parent.name}", flush=True)


def check_rebuild(environment: Environment):
    environment.pip("install", newest_wheel())
    for folder in environment.site_packages.glob(f"mylib/lib/torch-{TORCH.public_version}*"):
        shutil.rmtree(folder)
    assert "Run `python -m mylib build`." in environment.run(environment.python, "-c", "import mylib", status=1)
    builders = [environment.start(environment.python, "-m", "mylib", "build") for _ in range(2)]
    assert sum("Compiling mylib: 0 of" in output_of(builder) for builder in builders) == 1
    library = environment.run_example()
    assert environment.folder / "cache" in library.parents
    environment.run_cpp_example(library)


def check_sdist(environment: Environment):
    environment.run("git", "clone", "--quiet", ROOT, "clone")
    log = environment.run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", "clone")
    assert set(re.findall(r"(?m)^  - ([a-z]+)", log)) == {"setuptools"}, f"an sdist needs only setuptools:\n{log}"
    environment.pip("install", *environment.folder.glob("dist/*.tar.gz"))
    environment.run_example()


def check_git(environment: Environment):
    commit = environment.run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    environment.pip("install", f"git+{ROOT.as_uri()}@{commit}")
    environment.run_example()


ROUTES = {"empty": check_empty, "wheel": check_wheel, "rebuild": check_rebuild, "sdist": check_sdist, "git": check_git}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--route", action="append", choices=ROUTES)
    for route in parser.parse_args().route or ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            ROUTES[route](Environment(Path(folder).resolve()))
        print(f"{route}: installed, and ran the README's first example", flush=True)


if __name__ == "__main__":
    main()
