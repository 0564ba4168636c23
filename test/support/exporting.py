"""Exports a function of tensors to ONNX with either of torch's exporters, and runs the file."""

import io
import os
import sys
import warnings

import pytest
import torch
from records import as_tuple

# Neither runtime may report to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules.setdefault("openvino_telemetry", None)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
onnxruntime.disable_telemetry_events()

for_exporters = pytest.mark.parametrize("exporter", ["dynamo", "tracing"])


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return as_tuple(self.function(*tensors))


def export(function, exporter: str, example, *others, **options) -> bytes:
    """A valid file of standard nodes. The dimensions in which `others` differ from `example` are dynamic."""
    names = [f"input{position}" for position in range(len(example))]
    dims = [
        [dim for dim in range(first.dim()) if any(other.shape[dim] != first.shape[dim] for other in rest)]
        for first, *rest in zip(example, *others, strict=True)
    ]
    model, arguments = Model(function).eval(), (tuple(example),)
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in dims)
        program = torch.onnx.export(
            model, arguments, input_names=names, dynamic_shapes=(shapes,), verbose=False, **options
        )
        saved = program.model_proto.SerializeToString()
    else:
        axes = {name: {dim: f"{name}_{dim}" for dim in each} for name, each in zip(names, dims, strict=True)}
        with io.BytesIO() as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.onnx.export(model, arguments, file, input_names=names, dynamic_axes=axes, dynamo=False, **options)
            saved = file.getvalue()
    onnx.checker.check_model(saved, full_check=True)
    assert {node.domain for node in onnx.load_from_string(saved).graph.node} <= {""}
    return saved


def _feed(names, tensors):
    """An exporter drops the inputs that nothing reads."""
    return {name: tensors[int(name.removeprefix("input"))].contiguous().numpy() for name in names}


def in_onnx_runtime(saved: bytes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(saved, options, providers=["CPUExecutionProvider"])
    names = [input.name for input in session.get_inputs()]
    return lambda *tensors: tuple(map(torch.from_numpy, session.run(None, _feed(names, tensors))))


def in_openvino(saved: bytes):
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(core.read_model(saved), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    names = [input.name for input in onnx.load_from_string(saved).graph.input]
    return lambda *tensors: tuple(map(torch.tensor, compiled(_feed(names, tensors)).to_tuple()))


def assert_runs_alike(run, function, *samples) -> None:
    for inputs in samples:
        torch.testing.assert_close(run(*inputs), as_tuple(function(*inputs)), rtol=1e-4, atol=1e-4)
