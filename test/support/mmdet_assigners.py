"""mmdet's dynamic-k assigners with and without the switch. It runs in the process of `support.mmdet_models`."""

import torch
from mmdet.models.task_modules import DynamicSoftLabelAssigner, MlvlPointGenerator, SimOTAAssigner
from mmengine.structures import InstanceData

import mylib


def compare_dynamic_k():
    torch.manual_seed(0)
    grids = MlvlPointGenerator([8, 16], offset=0).grid_priors([(20, 24), (10, 12)], device="cpu", with_stride=True)
    priors = torch.cat(grids)
    reach = priors[:, 2:3] * (1 + 3 * torch.rand(len(priors), 4))
    boxes = torch.cat([priors[:, :2] - reach[:, :2], priors[:, :2] + reach[:, 2:]], 1)
    with mylib.accelerate(check=True) as handle:
        for count, has_masks in [(25, False), (3, True), (0, False)]:
            corners, logits = 120 * torch.rand(count, 2), torch.randn(len(priors), 7)
            truth = InstanceData(bboxes=torch.cat([corners, corners + 6 + 70 * torch.rand(count, 2)], 1))
            truth.labels = torch.randint(7, (count,))
            if has_masks:
                truth.masks = torch.rand(count, 160, 192) > 0.999
            soft = DynamicSoftLabelAssigner(2.0, 9, 2.0)
            for assigner, scores in [(SimOTAAssigner(1.5, 7, 2.0, 0.5), logits.sigmoid()), (soft, logits)]:
                assigner.assign(InstanceData(bboxes=boxes, scores=scores, priors=priors), truth)
    calls = {name.split(".")[-2]: count for name, count in handle.calls.items() if name.endswith(".assign")}
    return {"calls": calls, "differences": [*map(str, handle.differences)], "report": handle.report()}
