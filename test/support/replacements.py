"""Holds each replacement of the switch to its original, on its own probes and on changed copies of them."""

import contextlib
import itertools
import warnings

import torch
from torch.overrides import TorchFunctionMode

from mylib._torch import FakeTensorMode, TorchDispatchMode
from mylib.compat import _routing
from mylib.compat._pair import REFUSALS, unswitched
from mylib.compat.checking import map_tensors, mismatch, tensors_in
from mylib.compat.clients import Sample

_WAITING = ("_local_scalar_dense", "nonzero", "unique", "_unique", "masked_select", "equal", "bincount", "is_nonzero")
_SELECTING = ("nms", "batched_nms", "fast_nms", "nms_rotated", "soft_nms", "mask_nms")
_FROM_THE_LOADER = ("batch",)  # autocast narrows only what a network computes
_COPYING = (torch.Tensor.tolist, torch.Tensor.cpu)


class _Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        self.count += name.startswith(_WAITING) or name in _SELECTING
        self.count += any(index is not None and index.dtype == torch.bool for index in indices)
        return operator(*args, **(kwargs or {}))


class _Copies(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in _COPYING
        return function(*args, **(kwargs or {}))


def reads_of(call):
    """How often a GPU would wait: for a value that Python reads, or for a result whose size depends on values."""
    with _Waits() as waits, _Copies() as copies:
        call()
    return waits.count + copies.count


def pairs_of(handle, library):
    """The Python functions of the library that are switched."""
    pairs = (junction.pair for junction in list(_routing._junctions.values()))
    switched = {p.label: p for p in pairs if p.label in handle._log.switched and p.label.startswith(f"{library}.")}
    return [pair for _, pair in sorted(switched.items())]


def _calls(pair):
    with unswitched():
        return list(pair.probes(Sample()))


def _run(side, arguments, context=contextlib.nullcontext, is_original=False):
    """The result on a copy of the arguments, or the error with which that side refuses or declines them."""
    torch.default_generator.manual_seed(0)
    copy = map_tensors(lambda tensor: tensor.clone(), arguments)
    try:
        with context(), unswitched() if is_original else contextlib.nullcontext(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return side(copy)
    except REFUSALS as error:
        return error


def _both(pair, arguments, context=contextlib.nullcontext):
    """Nothing if mylib leaves the call to the original."""
    ours = _run(pair.ours, arguments, context)
    return [] if isinstance(ours, Exception) else [(ours, _run(pair.original, arguments, context, is_original=True))]


def _with_each_changed(arguments, change):
    """Copies with one tensor changed at a time, under that argument's name, and then one with all changed."""
    for name, value in arguments.items():
        for chosen in tensors_in(value)[:3]:
            if change(chosen) is not chosen:
                yield name, arguments | {name: map_tensors(lambda t, c=chosen: change(t) if t is c else t, value)}
    if tensors_in(arguments):
        yield "all", map_tensors(change, arguments)


def extra_reads(pair):
    for call in _calls(pair):
        if _both(pair, call):  # the first call may find out which release this is
            ours = reads_of(lambda call=call: _run(pair.ours, call))
            theirs = reads_of(lambda call=call: _run(pair.original, call, is_original=True))
            if ours > theirs + 1:
                yield f"{ours} reads for {theirs}"


def _stored_backwards(tensor):
    backwards = list(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards) if tensor.dim() > 1 else tensor


def _strides(result):
    """A stride that no index can multiply says nothing."""
    tensors = [tensor for tensor in tensors_in(result) if tensor.numel()]
    return [[step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in tensors]


def other_strides(pair):
    for call in _calls(pair)[:3]:
        for name, arguments in [("no", call), *_with_each_changed(call, _stored_backwards)]:
            for ours, theirs in _both(pair, arguments):
                if not isinstance(theirs, Exception) and _strides(ours) != _strides(theirs):
                    yield f"with {name} permuted, strides {_strides(ours)} for {_strides(theirs)}"


def _halved(tensor):
    return tensor.bfloat16() if tensor.dtype == torch.float32 else tensor


def other_dtypes(pair):
    call = _calls(pair)[0]
    for (name, arguments), on in itertools.product([("no", call), *_with_each_changed(call, _halved)], (False, True)):
        for ours, theirs in _both(pair, arguments, lambda on=on: torch.autocast("cpu", enabled=on)):
            dtypes = [{tensor.dtype for tensor in tensors_in(result)} for result in (ours, theirs)]
            if len(tensors_in(ours)) == len(tensors_in(theirs)):
                dtypes = [[tensor.dtype for tensor in tensors_in(result)] for result in (ours, theirs)]
            if not isinstance(theirs, Exception) and dtypes[0] != dtypes[1]:
                yield f"with {name} in bfloat16 and autocast={on}, {dtypes[0]} for {dtypes[1]}"


@contextlib.contextmanager
def _cuda_autocast():
    """`torch.autocast` turns itself off without a GPU, which fake tensors do not need."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)


def other_dtypes_on_cuda(pair):
    """Autocast has other rules there. Only code that reads no value can be tried."""
    if pair.eager_only or not torch.backends.cuda.is_built():
        return
    for name, call in _with_each_changed(_calls(pair)[0], lambda t: t.half() if t.dtype == torch.float32 else t):
        with FakeTensorMode(allow_non_fake_inputs=True):
            arguments = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cuda"), call)
            for results in _both(pair, arguments, _cuda_autocast):
                ours, theirs = ([tensor.dtype for tensor in tensors_in(result)] for result in results)
                if theirs and ours != theirs:
                    yield f"with {name} in float16 under autocast on CUDA, {ours} for {theirs}"


def declined_under_autocast(pair):
    call = _calls(pair)[0]
    if _both(pair, call):
        for name, arguments in [("no", call), *_with_each_changed(call, _halved)]:
            ours = _run(pair.ours, arguments, lambda: torch.autocast("cpu"))
            theirs = _run(pair.original, arguments, lambda: torch.autocast("cpu"), is_original=True)
            if isinstance(ours, Exception) and not isinstance(theirs, Exception) and name not in _FROM_THE_LOADER:
                yield f"with {name} in bfloat16, {ours!r}"


_RESHAPINGS = {
    "a dimension inserted": lambda t: t.unsqueeze(min(1, t.dim())),
    "a dimension put first": lambda t: t[None],
    "one row": lambda t: t[:1] if t.dim() else t,
    "a dimension less": lambda t: t[0] if t.dim() and len(t) else t,
}


def other_results_for_other_shapes(pair):
    """Such a call is mostly a user's mistake, which the switch must not hide."""
    for how, change in _RESHAPINGS.items():
        for name, arguments in _with_each_changed(_calls(pair)[0], change):
            for ours, theirs in _both(pair, arguments):
                if (
                    detail := repr(theirs)[:100]
                    if isinstance(theirs, Exception)
                    else mismatch(ours, theirs, pair.flips)
                ):
                    yield f"with {how} in {name}, {detail}"


def lost_gradients_of_options(pair):
    call = _calls(pair)[0]
    for name in [name for name, value in call.items() if type(value) in (int, float)]:
        option = torch.tensor(float(call[name]), requires_grad=True)
        for results in _both(pair, call | {name: option}):
            sums = [sum(t.sum() for t in tensors_in(result) if t.requires_grad) for result in results]
            ours, theirs = (
                torch.autograd.grad(total, option, allow_unused=True)[0] if torch.is_tensor(total) else None
                for total in sums
            )
            if theirs is not None and (detail := mismatch(ours, theirs)):
                yield f"the gradient of {name}: {detail}"


def faults_of(pairs):
    """transformers has dozens of copies of some functions. All have their reads counted, and one of each the rest."""
    one_of_each = {
        pair.label.rpartition(".")[2] if pair.label.startswith("transformers") else pair.label: pair for pair in pairs
    }
    kinds = [other_strides, other_dtypes, other_dtypes_on_cuda, declined_under_autocast]
    kinds += [other_results_for_other_shapes, lost_gradients_of_options]
    trials = [*itertools.product([extra_reads], pairs), *itertools.product(kinds, one_of_each.values())]
    return list(dict.fromkeys(f"{pair.label}: {fault}" for kind, pair in trials for fault in kind(pair)))
