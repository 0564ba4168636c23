import math

import torch
import torchvision
from torchvision.models.detection._utils import Matcher

from mylib.ops._definition import compute_dtype, definition_of
from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    count, objects = draw.count_up_to(5, 200, 20_000), draw.extent(3, 20, 70)
    truth, anchors = draw.boxes(objects, 40, 60), draw.boxes(count, 40, 60)
    if draw.choice(False, True):  # small anchors in the order of their places, as a detector has them
        centres = torch.stack([draw.uniform(0, 60, count).sort().values, draw.uniform(0, 40, count)], 1)
        halves = draw.uniform(1, 6, count, 2)
        anchors = torch.cat([centres - halves, centres + halves], 1)
    if draw.choice(False, True):  # ties, and IoUs that meet a threshold exactly
        truth, anchors = (torch.cat([b[:, :2].floor(), b[:, 2:].ceil()], 1) for b in (truth / 6, anchors / 6))
    high, low = draw.choice((0.5, 0.4), (0.7, 0.3), (0.5, 0.5), (0.2, 0.0))
    return {
        "truth": truth,
        "anchors": anchors,
        "high_threshold": high,
        "low_threshold": low,
        "allow_low_quality": draw.choice(False, True, True),
    }


def by_matcher(truth, anchors, high_threshold, low_threshold, allow_low_quality):
    """A true box that overlaps no anchor would claim them all, so it gets an added anchor to claim."""
    ious = torchvision.ops.box_iou(truth, anchors)
    with_added = torch.cat([ious, (ious == 0).all(1, keepdim=True)], 1)
    return Matcher(high_threshold, low_threshold, allow_low_quality)(with_added)[:-1], ious.amax(0)


RECORDS = [
    Record(
        name="match_boxes",
        schemas=(
            "mylib::match_boxes(Tensor truth, Tensor anchors, float high_threshold, float low_threshold, "
            "bool allow_low_quality=False) -> (Tensor, Tensor)",
        ),
        sample=sample,
        reference=definition_of("match_boxes"),
        data=("anchors",),
        coordinates=("truth",),
        bad_inputs=(
            BadInput("rotated anchors", {"anchors": torch.ones(3, 5)}, r"anchors must have shape \[3, 4\]"),
            BadInput("one bare box", {"truth": torch.ones(4)}, r"truth must have shape \[G, 4\], got \[4\]"),
            BadInput("boolean boxes", lambda a: {"truth": a["truth"].bool()}, "truth must be .* got Bool"),
            BadInput("swapped", {"high_threshold": 0.3, "low_threshold": 0.7}, "at most high_threshold, got 0.7 and"),
            BadInput("NaN threshold", {"high_threshold": math.nan}, "at most high_threshold, got .* and nan"),
        ),
        torchvision=by_matcher,
        result_dtypes=lambda a: (torch.int64, compute_dtype(a["truth"], a["anchors"])),
    )
]
