"""Stores a release's files and surface: run `python -m released.store FOLDER` once, with that release imported."""

import json
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

from mylib import layers as L
from mylib import ops
from released import surface


def boxes(count: int, side: float) -> torch.Tensor:
    return (side * torch.rand(count, 2, 2)).sort(1).values.flatten(1)


def modules() -> dict[str, tuple[nn.Module, tuple]]:
    """Each module of mylib.ops with inputs for it."""
    features, rois = torch.randn(1, 4, 8, 8), nn.functional.pad(boxes(3, 16), (1, 0))
    turned = torch.tensor([[0.0, 8, 7, 9, 5, 30], [0, 5, 9, 4, 8, -70]])
    pyramid = {"fine": features, "coarse": torch.randn(1, 4, 4, 4)}
    return {
        "RoIAlign": (ops.RoIAlign((2, 3), 0.5, 2, True), (features, rois)),
        "RoIAlignRotated": (ops.RoIAlignRotated(2, 0.5), (features, turned)),
        "RoIPool": (ops.RoIPool(2, 0.5), (features, rois)),
        "PSRoIAlign": (ops.PSRoIAlign(2, 0.5, 2), (features, rois)),
        "PSRoIPool": (ops.PSRoIPool(2, 0.5), (features, rois)),
        "MultiScaleRoIAlign": (
            ops.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=24),
            (pyramid, [boxes(6, 32)], [(32, 32)]),
        ),
        "DeformConv2d": (
            ops.DeformConv2d(4, 2, 3, stride=2, groups=2),
            (features, torch.randn(1, 18, 3, 3), torch.rand(1, 9, 3, 3)),
        ),
        "ReduceMin": (ops.ReduceMin(1, keepdim=True), (features,)),
        "ReduceMax": (ops.ReduceMax((2, 3)), (features,)),
    }


def declare() -> tuple[L.Program, L.Variable, L.Variable]:
    with L.Program() as program:
        image, rois = L.data("image", [None, 2, None, None]), L.data("rois", [None, 5])
        label = L.data("label", [None], dtype=torch.int64)
        features = L.deform_conv2d(L.conv2d(image, 4, 1, act="tanh"), 4, 3, padding=1, modulated=True)
        pooled = [L.roi_align(features, rois, 2), L.roi_pool(features, rois, 2), L.ps_roi_align(features, rois, 2)]
        logits = L.fc([*pooled, L.reduce_max(L.ps_roi_pool(features, rois, 2), dim=(2, 3))], 3)
        loss = L.mean(L.cross_entropy(logits, label))
    return program, logits, loss


def recurrent() -> nn.Module:
    with L.Program() as program:
        state = L.fc([L.data("x", [None, 3]), L.data("h", [None, 4])], 4, act="tanh")
        output = L.fc(state, 2)
    return L.Recurrent(program.module(output, state), reverse=True)


class Detector(nn.Module):
    """Calls every operator that has no module."""

    def forward(self, corners, scores, value, locations):
        turned = torch.cat([corners, 90 * scores[:, :1]], 1)
        best = scores[:, 0]
        return (
            ops.nms(corners, best, 0.3),
            ops.batched_nms(corners, best, scores[:, 1] > 0.5, 0.3),
            ops.soft_nms(corners, best),
            ops.nms_rotated(turned, best, 0.3),
            ops.box_iou_rotated(turned, turned),
            ops.multiclass_nms(corners[None], scores[None], 0.3, 0.2, 4),
            ops.ms_deform_attn(value, [(2, 3)], locations, locations[..., 0]),
            ops.new_empty_tensor(value, [0, 2]),
        )


def without_source_locations(archive: Path) -> None:
    """TorchScript keeps the paths of the sources beside the code, and loads as well without them."""
    with zipfile.ZipFile(archive) as source:
        entries = {name: source.read(name) for name in source.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(archive, "w") as target:
        for name, content in entries.items():
            target.writestr(name, content)


def store_files(folder: Path) -> None:
    calls = {}

    def keep(file: str, model, inputs: tuple) -> Path:
        with torch.no_grad():
            calls[file] = inputs, model(*inputs)
        return folder / file

    for name, (module, inputs) in modules().items():
        torch.save(module, keep(f"{name}.pickled.pt", module, inputs))
        path = keep(f"{name}.scripted.pt", module, inputs)
        torch.jit.script(module).save(path)
        without_source_locations(path)

    program, logits, loss = declare()
    model = program.module(logits)
    for parameter in model.parameters():  # offsets start at zero
        nn.init.normal_(parameter, std=0.3)
    data = torch.randn(1, 2, 6, 7), nn.functional.pad(boxes(3, 6), (1, 0)), torch.tensor([0, 2, 1])
    layer, sequence = recurrent(), (torch.randn(5, 2, 3), torch.randn(2, 4))
    for name, (module, inputs) in {"program": (model, data[:2]), "Recurrent": (layer, sequence)}.items():
        torch.save(module, keep(f"{name}.pickled.pt", module, inputs))
        torch.save(module.state_dict(), keep(f"{name}.state.pt", module, inputs))
    convolution, inputs = modules()["DeformConv2d"]
    torch.save(convolution.state_dict(), keep("DeformConv2d.state.pt", convolution, inputs))
    step = program.backward(loss)
    torch.save(step, keep("backward.pickled.pt", step, data))

    inputs = boxes(9, 20), torch.rand(9, 2), torch.randn(1, 6, 2, 3), torch.rand(1, 2, 2, 1, 2, 2)
    exported = torch.export.export(Detector(), inputs)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, keep("detector.exported.pt2", Detector(), inputs))
    detections = ops.multiclass_nms(inputs[0][None], inputs[1][None], 0.3, 0.2, 4)
    torch.save({"whole": detections, "fields": detections._asdict()}, folder / "detections.pt")
    torch.save(calls, folder / "calls.pt")


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    torch.manual_seed(0)
    store_files(destination)
    described = {"python": surface.python_names(), "schemas": surface.schemas(), "headers": surface.headers()}
    described["torch"] = torch.__version__.partition("+")[0]
    (destination / "surface.json").write_text(json.dumps(described, indent=1) + "\n")
