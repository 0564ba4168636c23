"""Runs a function in a process of its own, without paying for `import torch` each time."""

import multiprocessing
import traceback

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torchvision"])


def run_isolated(function, *arguments, timeout: float = 900):
    """`function(*arguments)` in a new process. It must be importable there, so define it outside the test files."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_answer, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        assert receiver.poll(timeout), f"no answer in {timeout} s"
        failure, result = receiver.recv()
    except EOFError:
        process.join()
        failure = f"the process died with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()
    assert failure is None, failure
    return result


def _answer(sender, function, arguments):
    try:
        sender.send((None, function(*arguments)))
    except Exception:
        sender.send((traceback.format_exc(), None))
