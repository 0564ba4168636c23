"""The criterion of RT-DETR and of D-FINE: all matched layers at once, and then all denoising ones."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._set_matching import (
    Objects,
    Padding,
    require_float32_losses,
    require_plain_numbers,
    sample_boxes,
    sent_to,
    separated,
)
from mylib.compat.clients.transformers import _detr_calls as calls
from mylib.compat.clients.transformers._detr_calls import D_FINE, RT_DETR, Outputs, Targets
from mylib.compat.clients.transformers._local_loss import LocalLosses

_PLAIN, _FINE = f"{RT_DETR}.RTDetrLoss", f"{D_FINE}.DFineLoss"
_NAMES, _LOCAL_NAMES = ("loss_vfl", "loss_bbox", "loss_giou"), ("loss_fgl", "loss_ddf")


def _criterion_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    sizes, config = calls.SAMPLE_SIZES, calls.SAMPLE_CONFIG

    def layer(queries: int) -> dict[str, Any]:
        shape, bins = (len(sizes), queries), 4 * (config.max_num_bins + 1)
        return calls.sample_outputs(sample, queries) | {
            "pred_corners": (4 * sample.randn(*shape, bins)).requires_grad_(),
            "ref_points": sample_boxes(sample, *shape),
            "teacher_corners": 4 * sample.randn(*shape, bins),
            "teacher_logits": sample.randn(*shape, config.num_labels),
        }

    places = torch.arange(4 * max(sizes), device="cpu").view(2, -1)
    outputs = calls.sample_outputs(sample) | {
        "auxiliary_outputs": [layer(calls.SAMPLE_QUERIES)],
        "dn_auxiliary_outputs": [layer(places.numel())],
        "denoising_meta_values": {"dn_positive_idx": [places[:, :n].flatten() for n in sizes], "dn_num_group": 2},
    }
    for kind in (owner, importlib.import_module(D_FINE).DFineLoss):
        yield {"self": kind(config).to(sample.device), "outputs": outputs, "targets": calls.sample_targets(sample)}


class _Group:
    """Layers whose queries are matched in the same way. Making one queues its losses, and reads nothing back."""

    def __init__(
        self, criterion: Any, layers: Sequence[Outputs], objects: Objects, divisor: int, given: Tensor | None = None
    ) -> None:
        logits, self.boxes = calls.stacked(layers, "logits"), calls.stacked(layers, "pred_boxes")
        require_float32_losses(objects.boxes, logits, self.boxes)
        require(logits.numel() and logits.shape[3] == criterion.num_classes, "for logits of another shape")
        if given is None:
            matches = calls.matches_by(criterion.matcher, logits, self.boxes, objects)
        else:
            matches = given.expand(len(layers), -1, -1)
        options = {"class_loss": "varifocal", "alpha": criterion.alpha, "gamma": criterion.gamma, "detach_focus": True}
        sums = ops.detr_losses(logits, self.boxes, objects.boxes, objects.labels, matches, **options)
        weights = [criterion.weight_dict[name] / divisor for name in _NAMES]
        self.terms = sums * sent_to(sums.device, weights, sums.dtype)

        has_local = "local" in criterion.losses
        self.refined = [index for index, layer in enumerate(layers) if has_local and "pred_corners" in layer]
        self.local = None
        if self.refined:
            span = slice(self.refined[0], self.refined[-1] + 1)
            require(len(layers[span]) == len(self.refined), "for layers that have corners here and there")
            self.local = LocalLosses(criterion, layers[span], self.boxes[span], objects, matches[span], divisor)

    def named(self, suffixes: Sequence[str], is_teacher: Iterator[bool]) -> dict[str, Tensor]:
        terms, local = iter(separated(self.terms)), iter(self.local.terms(is_teacher) if self.local else ())
        losses: dict[str, Tensor] = {}
        for index, suffix in enumerate(suffixes):
            losses |= {name + suffix: next(terms) for name in _NAMES}
            losses |= {name + suffix: next(local) for name in _LOCAL_NAMES if index in self.refined}
        return losses


@replaces(RT_DETR, "RTDetrLoss.forward", _criterion_calls, eager_only=True)
def _losses(original: Original, self: Any, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
    is_fine = calls.has_steps_of(self, _FINE, "get_loss", "loss_local", "unimodal_distribution_focal_loss")
    steps = ["loss_labels_vfl", "loss_boxes", "get_cdn_matched_indices", *["get_loss"] * (not is_fine)]
    require(calls.has_steps_of(self, _PLAIN, *steps), f"for {type(self).__name__}, which has steps of its own")
    require(list(self.losses) == ["vfl", "boxes", *["local"] * is_fine], f"for the losses {self.losses}")
    require_plain_numbers(self.alpha, self.gamma, *map(self.weight_dict.get, _NAMES + _LOCAL_NAMES * is_fine))

    objects, earlier = calls.objects_in(targets), list(outputs.get("auxiliary_outputs", ()))
    count = max(sum(objects.sizes), 1)
    suffixes = [f"_aux_{i}" for i in range(len(earlier))]
    # Older releases leave the denoising queries in the last layer, which then has a shape of its own.
    if earlier and earlier[0]["logits"].shape != outputs["logits"].shape:
        groups = {_Group(self, [outputs], objects, count): [""], _Group(self, earlier, objects, count): suffixes}
    else:
        groups = {_Group(self, [outputs, *earlier], objects, count): ["", *suffixes]}
    if noised := outputs.get("dn_auxiliary_outputs"):
        require("denoising_meta_values" in outputs, "for denoising layers without their meta values")
        meta = outputs["denoising_meta_values"]
        repeated, matches = _denoising_pairs(objects, meta)
        group = _Group(self, noised, repeated, count * meta["dn_num_group"], matches)
        groups[group] = [f"_dn_{i}" for i in range(len(noised))]

    are_proper = calls.are_proper(objects.boxes, *(group.boxes for group in groups))
    flags = iter(torch.cat([are_proper[None], *(group.local.is_teacher for group in groups if group.local)]).tolist())
    require(next(flags), calls.IMPROPER)
    return {name: term for group, ends in groups.items() for name, term in group.named(ends, flags).items()}


def _denoising_pairs(objects: Objects, meta: Mapping[str, Any]) -> tuple[Objects, Tensor]:
    """The objects, once for each denoising group, and the queries that were made from them."""
    queries, device = meta["dn_positive_idx"], objects.boxes.device
    sizes = [size * meta["dn_num_group"] for size in objects.sizes]
    require(meta["dn_num_group"] > 0 and list(map(len, queries)) == sizes, "for other denoising queries than objects")
    padding = Padding.of(sizes, device)
    images = torch.arange(len(sizes), device=device)[:, None]
    sources = torch.arange(max(sizes), device=device) % objects.counts.clamp(min=1)[:, None]
    repeated = Objects(objects.boxes[images, sources], objects.labels[images, sources], padding.counts, sizes)
    return repeated, padding.of_queries(torch.cat(list(queries)).to(device))
