"""The Hungarian assigner of DETR's family. The costs are mmdet's own, and stay on their device."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_switched, replaces, require

_MODULE = "mmdet.models.task_modules.assigners.hungarian_assigner"


def _one_image(sample: Sample, owner: type) -> Iterator[Arguments]:
    instances, device = sys.modules[_MODULE].InstanceData, sample.device
    assigner = owner([{"type": "ClassificationCost", "weight": 2.0}, {"type": "BBoxL1Cost", "weight": 5.0}])
    for queries, objects in [(9, 4), (3, 5)]:
        predicted = instances(bboxes=sample.boxes(queries).to(device), scores=sample.randn(queries, 3).to(device))
        truth = instances(bboxes=sample.boxes(objects).to(device), labels=sample.randint(3, objects).to(device))
        yield {
            "self": assigner,
            "pred_instances": predicted,
            "gt_instances": truth,
            "img_meta": {"img_shape": (20, 24)},
        }


@replaces(_MODULE, "HungarianAssigner.assign", _one_image, eager_only=True, keeps=["match_costs", "AssignResult"])
def _assign(original: Original, self: Any, pred_instances: Any, gt_instances: Any, img_meta: Any, **rest: Any) -> Any:
    queries, objects, labels = len(pred_instances), len(gt_instances), gt_instances.labels
    if not (queries and objects):
        return original()
    require(labels.dtype == torch.int64 and is_switched(labels.device), "for labels of another dtype or device")
    parts = [
        cost(pred_instances=pred_instances, gt_instances=gt_instances, img_meta=img_meta) for cost in self.match_costs
    ]
    costs = torch.stack(parts).sum(0).detach()
    # scipy raises an error for a NaN, which is how a user learns that training has diverged.
    require(costs.isfinite().all(), "for costs that are not finite")
    # mmdet wants each query's object, so here the queries are the columns.
    owners = ops.linear_assignment(costs.T).to(labels.device)
    return sys.modules[_MODULE].AssignResult(
        num_gts=objects, gt_inds=owners + 1, max_overlaps=None, labels=labels[owners].where(owners >= 0, -1)
    )
