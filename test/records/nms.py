from records import Draw, Record
from records._nms import CHECK_SCHEMA, UNKNOWN_MODE, bad_selection_inputs, detections, plain_nms


def sample(draw: Draw) -> dict:
    """The other modes have no ONNX form or upstream operator, so the record of nms_groups draws them."""
    count = draw.count_up_to(6, 90, 6000)
    return {
        "boxes": detections(draw, count),
        "scores": draw.normal(count),
        "iou_threshold": draw.choice(0.5, 0.3, 0.7, 0.0),
        "max_output": draw.choice(None, None, draw.extent(3, 20, 300)),
    }


def batched_sample(draw: Draw) -> dict:
    arguments = sample(draw)
    idxs = draw.indices(draw.extent(2, 5, 20), len(arguments["boxes"])) * draw.choice(1, -(2**40))
    return {"boxes": arguments.pop("boxes"), "scores": arguments.pop("scores"), "idxs": idxs, **arguments}


def torchvision_nms(boxes, scores, iou_threshold, max_output):
    import torchvision

    return torchvision.ops.nms(boxes, scores, iou_threshold)[:max_output]


def torchvision_batched_nms(boxes, scores, idxs, iou_threshold, max_output):
    import torchvision

    # Its default path shifts each class by an offset, which is not exact.
    return torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, idxs, iou_threshold)[:max_output]


RECORDS = [
    Record(
        name="nms",
        schemas=(
            "mylib::nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None, "
            'str mode="iou") -> Tensor',
            CHECK_SCHEMA,
        ),
        sample=sample,
        reference=plain_nms,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(*bad_selection_inputs(4, has_idxs=False), UNKNOWN_MODE),
        torchvision=torchvision_nms,
        data_dependent_shape=True,
    ),
    Record(
        name="batched_nms",
        schemas=(
            "mylib::batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, "
            'SymInt? max_output=None, str mode="iou") -> Tensor',
        ),
        sample=batched_sample,
        reference=plain_nms,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(*bad_selection_inputs(4, has_idxs=True), UNKNOWN_MODE),
        torchvision=torchvision_batched_nms,
        data_dependent_shape=True,
    ),
]
