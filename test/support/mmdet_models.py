"""Usage: python -m mylib run -m support.mmdet_models FOLDER. Runs small mmdet models, and writes what they did.

It is a program of its own because mmdet takes long to import, and mmengine changes the process's settings.
"""

import json
import sys
import traceback
from pathlib import Path

import cv2
import mmdet
import numpy as np
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from mmdet.testing import demo_mm_inputs
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch.utils._python_dispatch import TorchDispatchMode

import mylib
from support.mmdet_assigners import compare_dynamic_k
from support.probes import run_probes
from support.replacements import faults_of, pairs_of

CONFIGS = Path(mmdet.__file__).parent / ".mim/configs"
SIDE = 64

NARROW_RESNET = {"backbone.base_channels": 4, "backbone.stem_channels": 4, "backbone.init_cfg": None}
WIDTHS = [16, 32, 64, 128]
R_CNN = NARROW_RESNET | {
    "neck.in_channels": WIDTHS,
    "neck.out_channels": 8,
    "rpn_head.in_channels": 8,
    "rpn_head.feat_channels": 8,
    "roi_head.bbox_roi_extractor.out_channels": 8,
    "roi_head.bbox_head.in_channels": 8,
    "roi_head.bbox_head.fc_out_channels": 16,
    "train_cfg.rpn_proposal.max_per_img": 20,
    "test_cfg.rpn.max_per_img": 20,
    "test_cfg.rcnn.score_thr": 0.0,
    "test_cfg.rcnn.max_per_img": 10,
}
MASK_R_CNN = R_CNN | {
    "roi_head.mask_roi_extractor.out_channels": 8,
    "roi_head.mask_head.in_channels": 8,
    "roi_head.mask_head.conv_out_channels": 8,
}
MODEL_CHANGES = {
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py": MASK_R_CNN,
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py": R_CNN,
    "dcnv2/faster-rcnn_r50-mdconv-group4-c3-c5_fpn_1x_coco.py": R_CNN,
    "rtmdet/rtmdet_tiny_8xb32-300e_coco.py": {
        "backbone.widen_factor": 0.0625,
        "backbone.init_cfg": None,
        "neck.in_channels": WIDTHS[:3],
        "neck.out_channels": 8,
        "bbox_head.in_channels": 8,
        "bbox_head.feat_channels": 8,
        "bbox_head.exp_on_reg": True,  # or else an untrained head gives boxes of no size
    },
    "dyhead/atss_r50_fpn_dyhead_1x_coco.py": NARROW_RESNET
    | {
        "neck.0.in_channels": WIDTHS,
        "neck.0.out_channels": 32,
        "neck.1.in_channels": 32,
        "neck.1.out_channels": 32,
        "neck.1.num_blocks": 1,
        "bbox_head.in_channels": 32,
        "bbox_head.feat_channels": 32,
        "test_cfg.score_thr": 0.0,
    },
    "dino/dino-4scale_r50_8xb2-12e_coco.py": NARROW_RESNET
    | {
        "neck.in_channels": WIDTHS[1:],
        "num_queries": 20,
        "encoder.num_layers": 1,
        "encoder.layer_cfg.ffn_cfg.feedforward_channels": 16,
        "decoder.num_layers": 1,
        "decoder.layer_cfg.ffn_cfg.feedforward_channels": 16,
        "dn_cfg.group_cfg.num_dn_queries": 8,
    },
    "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py": NARROW_RESNET
    | {
        "data_preprocessor.batch_augments": None,
        "panoptic_head.in_channels": WIDTHS,
        "panoptic_head.num_queries": 10,
        "panoptic_head.pixel_decoder.encoder.num_layers": 1,
        "panoptic_head.transformer_decoder.num_layers": 1,
        "train_cfg.num_points": 64,
    },
}
# These fail in validation, or in their sampler, without more of mmcv than the usual models need.
VALIDATED_CHANGES = {
    "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py": NARROW_RESNET
    | {
        "neck.in_channels": WIDTHS,
        "neck.out_channels": 8,
        "bbox_head.in_channels": 8,
        "bbox_head.feat_channels": 8,
        "bbox_head.loc_filter_thr": 0.001,
        "test_cfg.score_thr": 0.0,
    },
    "pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py": R_CNN | {"train_cfg.rcnn.sampler.score_thr": 0.0},
    "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py": MASK_R_CNN,
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py": R_CNN
    | {
        "roi_head.bbox_roi_extractor.roi_layer.output_channels": 8,
        "roi_head.bbox_roi_extractor.roi_layer.deform_fc_channels": 8,
    },
}


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mylib":
            self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def small_config(path, changes=None):
    config = Config.fromfile(CONFIGS / path)
    config.merge_from_dict({f"model.{key}": value for key, value in (changes or MODEL_CHANGES[path]).items()})
    return config


def batch(path):
    return demo_mm_inputs(2, [[3, SIDE, SIDE]] * 2, num_items=[2, 3], with_mask=path.startswith("mask"))


def predict_and_train(path):
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(small_config(path).model))
    model.init_weights()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    with OperatorLog() as log:
        with torch.no_grad():
            found = model.eval().test_step(batch(path))[0].pred_instances
        loss, _ = model.parse_losses(model.train()(**model.data_preprocessor(batch(path), True), mode="loss"))
        loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return {
        "operators": sorted(log.names),
        "detections": len(found),
        "finite": all(bool(tensor.isfinite().all()) for tensor in (loss, found.bboxes, *model.parameters())),
        "changed": sum(not torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)),
    }


def write_squares(folder):
    """A data set in COCO's format."""
    images, annotations = [], []
    for index in range(4):
        x, y, side = 6 + 5 * index, 20 - 4 * index, 30
        image = np.zeros((SIDE, SIDE, 3), np.uint8)
        image[y : y + side, x : x + side] = 255
        cv2.imwrite(str(folder / f"{index}.png"), image)
        images.append({"id": index, "file_name": f"{index}.png", "height": SIDE, "width": SIDE})
        shape = {"bbox": [x, y, side, side], "segmentation": [[x, y, x + side, y, x + side, y + side, x, y + side]]}
        shape["iscrowd"] = 0
        annotations.append({"id": index + 1, "image_id": index, "category_id": 1, "area": side**2, **shape})
    categories = [{"id": number, "name": name} for number, name in enumerate(CocoDataset.METAINFO["classes"], 1)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(labels))


def use_small_images(config, folder, **dataset):
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(folder), **dataset)
        next(step for step in loader.dataset.pipeline if step.type.endswith("Resize")).scale = (SIDE, SIDE)
    config.update(work_dir=str(folder / "work"), randomness={"seed": 0}, log_level="ERROR")


def use_squares(config, folder):
    write_squares(folder)
    use_small_images(config, folder, ann_file="labels.json", data_prefix={"img": ""})
    config.val_evaluator.ann_file = str(folder / "labels.json")


def train_and_validate(config):
    """An epoch of two steps, and then the config's own metric."""
    config.train_cfg.max_epochs, config.default_hooks.checkpoint = 1, None
    runner, called = Runner.from_cfg(config), set()

    def note_call(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("mylib.compat.extensions"):
            called.add(frame.f_code.co_name)

    sys.settrace(note_call)
    try:
        runner.train()
    finally:
        sys.settrace(None)
    scalars = {name: history.current() for name, history in runner.message_hub.log_scalars.items()}
    return {"called": sorted(called), "scalars": {name: float(value) for name, value in scalars.items()}}


def validate_on_squares(path, folder):
    config = small_config(path, VALIDATED_CHANGES[path])
    use_squares(config, folder)
    return train_and_validate(config)


def train_with_the_runner(folder):
    """Then loads the checkpoint as a user would, and predicts."""
    config = small_config("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
    use_squares(config, folder)
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None, param_scheduler=None)
    config.train_cfg.max_epochs, config.default_hooks.checkpoint.interval = 6, 6
    config.optim_wrapper.clip_grad = {"max_norm": 10}
    runner = Runner.from_cfg(config)
    runner.train()
    losses, _ = runner.message_hub.get_scalar("train/loss").data
    model = init_detector(config, str(folder / "work/epoch_6.pth"), device="cpu")
    return {
        "losses": losses.tolist(),
        "masks": list(inference_detector(model, str(folder / "0.png")).pred_instances.masks.shape),
    }


def compare_the_switch():
    """With boxes that mmdet treats apart: some of no area, and some that cross the image's edge."""
    torch.manual_seed(0)
    corners = torch.rand(40, 2) * 60 - 1
    boxes = torch.cat([corners, corners + torch.rand(40, 2) * 70], 1)
    flat = boxes.clone()
    flat[::7, 2] = flat[::7, 0]
    head = MODELS.build({"type": "FCNMaskHead", "num_convs": 0, "in_channels": 1, "num_classes": 3})
    meta = {"scale_factor": (0.7, 1.1), "ori_shape": (90, 110)}
    with mylib.accelerate(check=True) as handle:
        for mode in ("iou", "iof", "giou"):
            for first, second in [(boxes, flat), (flat, flat), (boxes, boxes.flip(1))]:
                bbox_overlaps(first, second[:9], mode)
                bbox_overlaps(first, second, mode, is_aligned=True)
        for rescale, threshold in [(True, 0.5), (False, 0.7), (True, 0.1), (True, -1)]:
            masks, labels = 3 * torch.randn(40, 3, 28, 28), torch.arange(40) % 3
            head._predict_by_feat_single(
                masks, flat.clone(), labels, meta, Config({"mask_thr_binary": threshold}), rescale
            )
        _, failed = run_probes(handle, "mmdet")
    with mylib.accelerate() as unchecked:
        failed |= dict.fromkeys(faults_of(pairs_of(unchecked, "mmdet")), "on a changed probe")
    calls = {name.rpartition(".")[2]: count for name, count in handle.calls.items()}
    return {"calls": calls, "differences": [*map(str, handle.differences)], "failed": failed, "report": handle.report()}


def compare_the_hungarian_assigner():
    """With DINO's costs, for fewer objects than queries, for more, and for none."""
    torch.manual_seed(0)
    costs = [{"type": "FocalLossCost"}, {"type": "BBoxL1Cost", "box_format": "xywh"}, {"type": "IoUCost"}]
    assigner = TASK_UTILS.build({"type": "HungarianAssigner", "match_costs": costs})
    predicted = InstanceData(bboxes=30 * torch.rand(20, 2, 2).cumsum(1).flatten(1), scores=torch.randn(20, 3))
    boxes, labels = 30 * torch.rand(25, 2, 2).cumsum(1).flatten(1), torch.randint(3, (25,))

    def assignments():
        truths = [InstanceData(bboxes=boxes[:count], labels=labels[:count]) for count in (6, 25, 0)]
        results = [assigner.assign(predicted, truth, {"img_shape": (SIDE, SIDE)}) for truth in truths]
        return [[result.num_gts, result.gt_inds.tolist(), result.labels.tolist()] for result in results]

    expected = assignments()
    with mylib.accelerate() as handle:
        actual = assignments()
    calls = sum(count for name, count in handle.calls.items() if "HungarianAssigner" in name)
    return {"actual": actual, "expected": expected, "calls": calls}


def outcome_of(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return {"error": traceback.format_exc()}


def main(folder):
    init_default_scope("mmdet")
    outcomes = {path.partition("/")[0]: outcome_of(predict_and_train, path) for path in MODEL_CHANGES}
    outcomes |= {"switch": outcome_of(compare_the_switch), "runner": outcome_of(train_with_the_runner, folder)}
    outcomes |= {path: outcome_of(validate_on_squares, path, folder) for path in VALIDATED_CHANGES}
    outcomes["hungarian"] = outcome_of(compare_the_hungarian_assigner)
    outcomes["dynamic_k"] = outcome_of(compare_dynamic_k)
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
