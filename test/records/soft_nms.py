import torch

from records import BadInput, Draw, Record
from records._nms import as_computed, bad_selection_inputs, detections, iou_with, same_class


def sample(draw: Draw) -> dict:
    count = draw.count_up_to(6, 70, 1500)
    return {
        "boxes": detections(draw, count),
        "scores": draw.uniform(0, 1, count),
        "iou_threshold": draw.choice(0.3, 0.6, 0.0),
        "sigma": draw.choice(0.5, 0.1),
        "score_threshold": draw.choice(2**-10, 0.125, 0.0),  # the same in every dtype
        "method": draw.choice("linear", "gaussian"),
        "idxs": draw.choice(None, draw.indices(3, count)),
        "max_output": draw.choice(None, None, draw.extent(3, 20, 300)),
    }


def plain_soft_nms(
    boxes, scores, iou_threshold=0.3, sigma=0.5, score_threshold=1e-3, method="linear", idxs=None, max_output=None
):
    boxes, current = as_computed(boxes.detach()), scores.detach().double()
    score_threshold = torch.tensor(score_threshold, dtype=torch.float64).to(scores.dtype).item()
    running = current >= score_threshold
    indices, lowered = [], []
    while running.any() and len(indices) != max_output:
        best = running.nonzero()[current[running].argmax()].item()
        indices.append(best)
        lowered.append(current[best].item())
        iou = iou_with(boxes[best], boxes).double()
        factor = 1 - iou if method == "linear" else torch.exp(-iou * iou / sigma)
        hit = (iou > 0) & (method == "gaussian" or iou > iou_threshold) & same_class(idxs, best)
        current = torch.where(hit, current * factor, current)
        running &= current >= score_threshold
        running[best] = False
    return torch.tensor(indices, dtype=torch.int64), torch.tensor(lowered, dtype=torch.float64).to(scores.dtype)


RECORDS = [
    Record(
        name="soft_nms",
        schemas=(
            "mylib::soft_nms(Tensor boxes, Tensor scores, float iou_threshold=0.29999999999999999, float sigma=0.5, "
            'float score_threshold=0.001, str method="linear", Tensor? idxs=None, SymInt? max_output=None) '
            "-> (Tensor, Tensor)",
            "mylib::_check_soft_nms(Tensor boxes, Tensor scores, float sigma, str method, Tensor? idxs, "
            "SymInt? max_output) -> ()",
        ),
        sample=sample,
        reference=plain_soft_nms,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(
            *bad_selection_inputs(4, has_idxs=True),
            BadInput("unknown method", {"method": "hard"}, "method must be 'linear' or 'gaussian', got 'hard'"),
            BadInput("zero sigma", {"method": "gaussian", "sigma": 0.0}, "sigma must be positive, got 0"),
        ),
        data_dependent_shape=True,
    )
]
