"""Stores a release's files and surface: run `python -m released.store FOLDER` once, with that release imported."""

import json
import sys
import warnings
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

import mylib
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
    """Calls the operators of suppression and attention."""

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


class BoxesAndMasks(nn.Module):
    """Calls the operators of boxes, training targets and masks."""

    def forward(self, corners: Tensor, scores: Tensor, maps: Tensor, coefficients: Tensor) -> list[Tensor]:
        others, best = corners.flip(0) + 0.5, scores[:, 0]
        turned = torch.cat([corners, 90 * scores[:, :1]], 1)
        points, labels = (corners[:, :2] + corners[:, 2:]) / 2, scores[None, :2].argmax(2)
        matches, weights = ops.task_aligned_assign(
            scores[None], corners[None], points, corners[None, :2], labels, topk=1
        )
        masks = ops.assemble_masks(maps, coefficients, corners, [20, 20])
        components, areas = ops.connected_components(masks)
        return [
            ops.box_iou(corners, others, mode="iof"),
            ops.generalized_box_iou(corners, others),
            ops.distance_box_iou(corners, others),
            ops.complete_box_iou(corners, others, paired=True),
            ops.box_probiou(turned, turned.flip(0) + 1),
            ops.generalized_box_iou_loss(corners, others),
            ops.distance_box_iou_loss(corners, others, "sum"),
            ops.complete_box_iou_loss(corners, others, "mean"),
            ops.box_iou_rotated_loss(turned, turned + 1),
            ops.sigmoid_focal_loss(coefficients, coefficients.flip(0).sigmoid(), 0.3, 1.5),
            ops.fast_nms(corners, best, 0.3),
            ops.match_boxes(corners[:3] + 0.25, corners, 0.6, 0.3, True)[0],
            matches,
            weights,
            ops.point_sample(maps[None], scores[None]),
            ops.resize_masks(maps, [9, 11], None, [12, 12], [1, 2, 8, 9]),
            ops.mask_stability(maps, [9, 11]),
            ops.resize_argmax(maps, [9, 11]),
            ops.paste_masks(maps.sigmoid(), corners[:3], [20, 20]),
            ops.assembled_mask_loss(maps, coefficients, corners / 4, masks[:, ::4, ::4]),
            masks,
            ops.masks_to_boxes(masks),
            ops.mask_iou(masks, masks),
            ops.mask_nms(masks, best, 0.3),
            components,
            areas,
        ]


def box_and_mask_step() -> L.BackwardGraph:
    """A stored backward graph names the private operators that give gradients."""
    with L.Program() as program:
        maps, corners = L.data("maps", [1, 3, 5, 5]), L.data("corners", [None, 4])
        prototypes, coefficients = L.conv2d(maps, 3, 1), L.fc(corners / 20, 3)
        moved = corners + L.fc(coefficients, 4)
        masks = L.assemble_masks(prototypes[0], coefficients, corners / 4, [5, 5], None)
        terms = [
            L.complete_box_iou_loss(moved, corners),
            L.generalized_box_iou(moved, corners),
            L.sigmoid_focal_loss(coefficients, corners[:, :3] / 20),
            L.assembled_mask_loss(prototypes[0], coefficients, corners / 4, masks > 0),
            L.point_sample(prototypes, moved[None, :, :2] / 20),
            L.resize_masks(masks, [7, 7], None),
        ]
        loss = sum(L.mean(term) for term in terms)
    return program.backward(loss)


def holder_of_a_switch() -> nn.Module:
    """A pickled model may hold the handle of the switch, with what it has reported."""
    import torchvision

    module, apart = nn.ReLU(), torch.tensor([[-11.0, -11, -1, -1], [0, 0, 10, 10]])
    with mylib.accelerate(check=True) as module.handle, warnings.catch_warnings():
        warnings.simplefilter("ignore", mylib.compat.DifferenceWarning)
        torchvision.ops.batched_nms(apart, torch.tensor([0.9, 0.8]), torch.tensor([1, 0]), 0.5)
    module.differences = list(module.handle.differences)
    return module


def without_source_locations(archive: Path) -> None:
    """TorchScript keeps the paths of the sources beside the code, and loads as well without them."""
    with zipfile.ZipFile(archive) as source:
        entries = {name: source.read(name) for name in source.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(archive, "w") as target:
        for name, content in entries.items():
            target.writestr(name, content)


def store_scripted(module: nn.Module, path: Path) -> None:
    torch.jit.script(module).save(path)  # noqa: TID251  (releases are stored with a torch that has it)
    without_source_locations(path)


def store_exported(module: nn.Module, inputs: tuple, path: Path) -> None:
    exported = torch.export.export(module, inputs)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, path)


def store_files(folder: Path) -> None:
    calls = {}

    def keep(file: str, model, inputs: tuple) -> Path:
        with torch.no_grad():
            calls[file] = inputs, model(*inputs)
        return folder / file

    for name, (module, inputs) in modules().items():
        torch.save(module, keep(f"{name}.pickled.pt", module, inputs))
        store_scripted(module, keep(f"{name}.scripted.pt", module, inputs))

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
    store_exported(Detector(), inputs, keep("detector.exported.pt2", Detector(), inputs))
    detections = ops.multiclass_nms(inputs[0][None], inputs[1][None], 0.3, 0.2, 4)
    torch.save({"whole": detections, "fields": detections._asdict()}, folder / "detections.pt")

    module, inputs = BoxesAndMasks(), (boxes(9, 20), torch.rand(9, 2), torch.randn(3, 5, 5), torch.randn(9, 3))
    store_exported(module, inputs, keep("boxes_and_masks.exported.pt2", module, inputs))
    store_scripted(module, keep("boxes_and_masks.scripted.pt", module, inputs))
    step = box_and_mask_step()
    torch.save(step, keep("backward_of_boxes_and_masks.pickled.pt", step, (inputs[2][None], inputs[0])))
    holder = holder_of_a_switch()
    torch.save(holder, keep("holder_of_a_switch.pickled.pt", holder, (inputs[3],)))
    torch.save({name: getattr(ops, name) for name in ops.__all__}, folder / "names.pt")
    torch.save(calls, folder / "calls.pt")


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    torch.manual_seed(0)
    store_files(destination)
    described = {"python": surface.python_names(), "schemas": surface.schemas(), "headers": surface.headers()}
    described["torch"] = torch.__version__.partition("+")[0]
    (destination / "surface.json").write_text(json.dumps(described, indent=1) + "\n")
