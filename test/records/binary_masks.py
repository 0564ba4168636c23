import torch
from torch import Tensor

from mylib.ops._definition import definition_of
from records import BadInput, Draw, Record
from records._binary_masks import bad_mask_inputs, mask_size, plain_components, plain_mask_nms, random_masks

MODES = ("iou", "iof", "ios")
BAD_MODE = BadInput("unknown mode", {"mode": "giou"}, "mode must be 'iou', 'iof' or 'ios', got 'giou'")


def iou_sample(draw: Draw) -> dict:
    size, others = mask_size(draw), draw.extent(3, 12, 90)
    return {
        "masks1": random_masks(draw, draw.count, size),
        "masks2": random_masks(draw, others, size),
        "mode": draw.choice(*MODES),
    }


def nms_sample(draw: Draw) -> dict:
    count = draw.count_up_to(6, 70, 200)
    return {
        "masks": random_masks(draw, count, mask_size(draw)),
        "scores": draw.normal(count),
        "iou_threshold": draw.choice(0.5, 0.2, 0.8, 0.0),
        "idxs": draw.choice(None, draw.indices(draw.extent(2, 4, 12), count) * draw.choice(1, -(2**40))),
        "mode": draw.choice(*MODES),
    }


def components_sample(draw: Draw) -> dict:
    return {"masks": random_masks(draw, draw.count, mask_size(draw)), "connectivity": draw.choice(4, 8)}


def torchvision_boxes(masks: Tensor) -> Tensor:
    import torchvision

    if torchvision.__version__.startswith("0.24."):  # it refuses a blank mask, to which later releases give zeros
        masks = masks != 0
        masks[:, :1, :1] |= ~masks.flatten(1).any(1)[:, None, None]
    return torchvision.ops.masks_to_boxes(masks)


RECORDS = [
    Record(
        name="masks_to_boxes",
        schemas=("mylib::masks_to_boxes(Tensor masks) -> Tensor",),
        sample=lambda draw: {"masks": random_masks(draw, draw.count, mask_size(draw))},
        reference=definition_of("masks_to_boxes"),
        discrete=("masks",),
        bad_inputs=bad_mask_inputs("masks"),
        torchvision=torchvision_boxes,
        result_dtypes=lambda _: (torch.float32,),
    ),
    Record(
        name="mask_iou",
        schemas=('mylib::mask_iou(Tensor masks1, Tensor masks2, str mode="iou") -> Tensor',),
        sample=iou_sample,
        reference=definition_of("mask_iou"),
        discrete=("masks1", "masks2"),
        bad_inputs=(
            *bad_mask_inputs("masks1"),
            *bad_mask_inputs("masks2"),
            BadInput("other width", lambda a: {"masks2": a["masks2"][:, :, 1:]}, "masks2 must have shape"),
            BadInput("other height", lambda a: {"masks2": a["masks2"][:, 1:]}, "masks2 must have shape"),
            BAD_MODE,
        ),
        result_dtypes=lambda _: (torch.float32,),
    ),
    Record(
        name="mask_nms",
        schemas=(
            'mylib::mask_nms(Tensor masks, Tensor scores, float iou_threshold, Tensor? idxs=None, str mode="iou") '
            "-> Tensor",
            "mylib::_check_mask_nms(Tensor masks, Tensor scores, Tensor? idxs, str mode) -> ()",
        ),
        sample=nms_sample,
        reference=plain_mask_nms,
        data=("scores",),
        discrete=("masks", "idxs"),
        bad_inputs=(
            *bad_mask_inputs("masks"),
            BadInput("few scores", lambda a: {"scores": a["scores"][:4]}, r"scores must have shape \[5\], got \[4\]"),
            BadInput("integer scores", lambda a: {"scores": a["scores"].long()}, "scores must be .* got Long"),
            BadInput("few idxs", {"idxs": torch.zeros(4)}, r"idxs must have shape \[5\], got \[4\]"),
            BadInput("complex idxs", {"idxs": torch.zeros(5, dtype=torch.complex64)}, "idxs must be .* ComplexFloat"),
            BAD_MODE,
        ),
        data_dependent_shape=True,
    ),
    Record(
        name="connected_components",
        schemas=("mylib::connected_components(Tensor masks, int connectivity=8) -> (Tensor labels, Tensor areas)",),
        sample=components_sample,
        reference=plain_components,
        discrete=("masks",),
        bad_inputs=(
            *bad_mask_inputs("masks"),
            BadInput("connectivity as scipy's", {"connectivity": 2}, "connectivity must be 4 or 8, got 2"),
            BadInput(
                "areas past int32",
                {"masks": torch.zeros(1, 1, 1, dtype=torch.bool).expand(1, 2**16, 2**15)},
                "masks must have at most 2147483647 pixels each",
            ),
        ),
    ),
]
