"""Both ONNX exporters, and ONNX Runtime on other values and sizes than those exported."""

import re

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


def is_refused(record):
    return record.name in REFUSED if record.is_public else not record.definition


def with_larger_images(record, arguments):
    """The sample with one more row and column in its maps and masks, or as it is if the operator refuses that."""

    def enlarged(tensor):
        for dim in (-2, -1) if tensor.dim() >= 3 and tensor.numel() else ():
            tensor = torch.cat([tensor.narrow(dim, 0, 1), tensor.flip(dim)], dim)
        return tensor

    larger = map_tensors(enlarged, arguments, {*record.data, *record.discrete} - {"weight"})
    try:
        record.function(**larger)
    except (RuntimeError, ValueError):
        return arguments
    return larger


@for_exporters
@for_records(lambda record: not is_refused(record))
def test_onnx_runtime_gives_the_eager_result(record, exporter):
    if record.name == "deform_conv2d" and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("this ONNX Runtime, the last for Python 3.10, has no DeformConv")
    for seed in range(SEEDS[exporter]):
        example, *others = (record.arguments(seed, count=count) for count in (EXPORTED_COUNT, *OTHER_COUNTS))
        if exporter == "tracing" or all(min(t.shape[-2:]) > 1 for t in tensors_in(example) if t.dim() >= 3):
            others.append(with_larger_images(record, others[0]))  # torch.export fixes a size of 1
        call, tensors = over_tensors(record.function, example)
        opset = 16 if seed % 2 and record.name != "deform_conv2d" else 20
        run = in_onnx_runtime(export(call, exporter, tensors, *map(tensors_in, others), opset_version=opset))
        for arguments in others:
            actual, expected = run(*tensors_in(arguments)), as_tuple(record.function(**arguments))
            note = f"seed {seed}, shapes {[list(tensor.shape) for tensor in tensors_in(arguments)]}"
            assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected], note
            record.assert_matches(actual, expected, arguments, note)


@for_exporters
@for_records(is_refused)
def test_an_operator_with_no_onnx_form_is_named(record, exporter):
    call, tensors = over_tensors(record.function, record.arguments(count=EXPORTED_COUNT))
    with pytest.raises(RuntimeError, match=f"mylib's {record.name.lstrip('_')} has no ONNX form"):
        export(call, exporter, tensors)
