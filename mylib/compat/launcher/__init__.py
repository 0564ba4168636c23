"""`python -m mylib run`: a program runs as usual, and each of its processes calls `provide` and `accelerate`.

The program gets a fresh interpreter, with _startup/sitecustomize.py on its PYTHONPATH. Its workers inherit that.
For a report, each process rewrites a file with its log after every call, since workers are often killed.
"""

import argparse
import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from mylib.compat import clients, extensions
from mylib.compat._accelerate import accelerate, names_in
from mylib.compat._log import Log
from mylib.compat._routing import ROUTER
from mylib.compat.launcher._program import command_for, wait_for
from mylib.compat.report._text import text_of

_FLAGS = {
    "report": "print the report of all its processes at the end",
    "check": "also run the original on every call, and compare",
    "cuda": "also switch CUDA tensors",
    "export": "let torch.export record mylib's operators",
    "strict": "make a call that would be left to the original raise an error",
}
_LISTS = {"only": "switch only these libraries or functions", "skip": "leave these libraries or functions as they are"}


def main(words: list[str]) -> int:
    """Returns the program's exit status."""
    parser = argparse.ArgumentParser(
        "python -m mylib run",
        usage="%(prog)s [options] (script.py | -m module | command) [arguments ...]",
        description="Runs a program, and the Python processes that it starts, under mylib.accelerate().",
        allow_abbrev=False,
    )
    for flag, meaning in _FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    for option, meaning in _LISTS.items():
        parser.add_argument(
            f"--{option}", action="extend", type=lambda text: text.split(","), metavar="A,B", help=meaning
        )
    start = 0
    while start < len(words) and (words[start].startswith("--") or words[start] == "-h"):
        start += 1 + (words[start][2:] in _LISTS)
    options, program = vars(parser.parse_args(words[:start])), words[start:]
    try:
        for option in filter(options.get, _LISTS):
            names_in(f"--{option}", options[option])
        command = command_for(program)
    except ValueError as error:
        parser.error(str(error).removeprefix("accelerate: "))
    if not options.pop("report"):
        os.execve(command[0], command, _environment(options, None))
    with tempfile.TemporaryDirectory(prefix="mylib-", ignore_cleanup_errors=True) as folder:
        status = wait_for(subprocess.Popen(command, env=_environment(options, folder), close_fds=False))
        log = Log(check=options["check"])
        for path in sorted(Path(folder).iterdir()):
            if stored := path.read_bytes():
                log.merge(pickle.loads(stored))
    if not log.unreached:
        log.unreached["the program"] = f"in this Python environment it imported none of {', '.join(clients.LIBRARIES)}"
    print(text_of(log))
    return status if status >= 0 else 128 - status


def _environment(options: dict[str, Any], folder: str | None) -> dict[str, str]:
    libraries = [*clients.LIBRARIES, *extensions.EXTENSIONS]
    settings: dict[str, Any] = {"options": options, "logs": folder, "libraries": libraries, "prefix": sys.prefix}
    settings["extensions"] = [extension.module for extension in extensions.EXTENSIONS.values()]
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    return {**os.environ, "MYLIB_RUN": json.dumps(settings), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start(settings: dict[str, Any]) -> None:
    """In each process of the program."""
    for name in extensions.EXTENSIONS:
        with contextlib.suppress(RuntimeError):  # its library has gone on without it
            extensions.provide(name)
    log, writing = accelerate(**settings["options"])._log, threading.Lock()

    def save() -> None:
        if writing.acquire(blocking=False):
            try:
                log.provided = extensions.in_use()
                # Never truncated, so that a kill leaves a whole log. A pickle knows where it ends.
                file = os.open(Path(settings["logs"], str(os.getpid())), os.O_WRONLY | os.O_CREAT, 0o600)
                os.write(file, pickle.dumps(log))
                os.close(file)
            except (FileNotFoundError, RuntimeError):
                pass  # the report is out already, or another thread is adding to the log
            finally:
                writing.release()

    if settings["logs"]:
        ROUTER.on_logged = save
        os.register_at_fork(after_in_child=log.forget_calls)
        atexit.register(save)
        save()
