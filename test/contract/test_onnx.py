"""Both ONNX exporters, and ONNX Runtime on other values and sizes than those exported."""

import contextlib
import itertools
import re
from functools import partial

import pytest
import torch
from records import as_tuple, map_tensors, tensors_in
from support import PROJECT_ROOT
from support.calls import over_tensors
from support.exporting import export, for_exporters, in_onnx_runtime, onnxruntime

from contract import for_records

# The page's list is the promise: every other public operator must export.
_LISTED = (PROJECT_ROOT / "docs/export.md").read_text().partition("### Operators with no ONNX form")[2]
REFUSED = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", _LISTED.partition("\n#")[0])))

# The default exporter takes seconds, and both translate the same forms, so the tracing one tries more options.
SEEDS = {"dynamo": 1, "tracing": 6}
EXPORTED_COUNT, OTHER_COUNTS = 5, (23, 1, 0)
# Tiny values meet an operator's small constants, and thirty times a logit is a confident one.
FACTORS = (1e-4, 30, 1e4)
MOST_EXTENTS = 8


def is_refused(record):
    return record.name in REFUSED if record.is_public else not record.definition


def is_accepted(record, arguments):
    with contextlib.suppress(RuntimeError, ValueError, IndexError):
        return record.function(**arguments) is not None
    return False


def with_larger_images(record, arguments):
    """The sample with one more row and column in its maps and masks."""

    def enlarged(tensor):
        for dim in (-2, -1) if tensor.dim() >= 3 and tensor.numel() else ():
            tensor = torch.cat([tensor.narrow(dim, 0, 1), tensor.flip(dim)], dim)
        return tensor

    return map_tensors(enlarged, arguments, {*record.data, *record.discrete} - {"weight"})


def with_other_magnitudes(record, arguments):
    """Each argument of the data scaled alone, and all together."""
    for names in dict.fromkeys([*((name,) for name in record.data), record.data]):
        for factor in FACTORS:
            yield f"{names} times {factor}", map_tensors(partial(torch.mul, other=factor), arguments, names)


def without_elements(record, seed, example):
    """The samples in which one extent is 0, such as the images or the objects, and the options are the example's."""
    for emptied, count in itertools.product(range(MOST_EXTENTS), (EXPORTED_COUNT, 0)):
        with contextlib.suppress(RuntimeError, ValueError, IndexError, ZeroDivisionError):  # there is no such sample
            sample = record.arguments(seed, count=count, emptied=emptied)
            same_options = map_tensors(torch.Tensor.dim, sample) == map_tensors(torch.Tensor.dim, example)
            empty = {name for name in sample if not all(tensor.numel() for tensor in tensors_in(sample, [name]))}
            if same_options and empty and "weight" not in empty:  # a convolution's channels are fixed
                yield f"extent {emptied} emptied at count {count}", sample


def changes_a_size_of_one(example, sample):
    pairs = zip(tensors_in(example), tensors_in(sample), strict=True)
    return any(old == 1 != new for first, second in pairs for old, new in zip(first.shape, second.shape, strict=True))


def trials(record, seed, example, exporter):
    """By what sets them apart, the samples that a file exported from `example` must take."""
    found = {f"count {count}": record.arguments(seed, count=count) for count in OTHER_COUNTS}
    many = record.arguments(seed, count=OTHER_COUNTS[0])
    more = [("larger images", with_larger_images(record, many)), *with_other_magnitudes(record, many)]
    for label, sample in (*more, *without_elements(record, seed, example)):
        is_fixed = exporter == "dynamo" and changes_a_size_of_one(example, sample)  # torch.export fixes that
        if not is_fixed and is_accepted(record, sample):
            found[label] = sample
    return found


@for_exporters
@for_records(lambda record: not is_refused(record))
def test_onnx_runtime_gives_the_eager_result(record, exporter):
    if record.name == "deform_conv2d" and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("this ONNX Runtime, the last for Python 3.10, has no DeformConv")
    faults = []
    for seed in range(SEEDS[exporter]):
        example = record.arguments(seed, count=EXPORTED_COUNT)
        others = trials(record, seed, example, exporter)
        call, tensors = over_tensors(record.function, example)
        opset = 16 if seed % 2 and record.name != "deform_conv2d" else 20
        run = in_onnx_runtime(export(call, exporter, tensors, *map(tensors_in, others.values()), opset_version=opset))
        for label, arguments in others.items():
            try:
                actual, expected = run(*tensors_in(arguments)), as_tuple(record.function(**arguments))
                assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
                record.assert_matches(actual, expected, arguments)
            except Exception as error:
                shapes = [list(tensor.shape) for tensor in tensors_in(arguments)]
                faults.append(f"seed {seed}, {label}, shapes {shapes}: {' '.join(str(error).split())}")
    assert not faults, "\n".join(faults)


@for_exporters
@for_records(is_refused)
def test_an_operator_with_no_onnx_form_is_named(record, exporter):
    call, tensors = over_tensors(record.function, record.arguments(count=EXPORTED_COUNT))
    with pytest.raises(RuntimeError, match=f"mylib's {record.name.lstrip('_')} has no ONNX form"):
        export(call, exporter, tensors)
