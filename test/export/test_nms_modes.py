"""ONNX's NonMaxSuppression knows only the IoU."""

import pytest
from records import all_records
from support.calls import over_tensors
from support.exporting import export


@pytest.mark.parametrize(("name", "exporter"), [("nms", "dynamo"), ("nms", "tracing"), ("batched_nms", "tracing")])
def test_another_mode_is_refused_by_name(name, exporter):
    record = all_records()[name]
    call, tensors = over_tensors(record.function, record.arguments(count=5) | {"mode": "ios"})
    with pytest.raises(RuntimeError, match=f"mylib's {name} has no ONNX form for mode='ios'"):
        export(call, exporter, tensors)
