"""The processors and the point sampling of transformers give their own results under the switch."""

import functools
import importlib
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.replacements import reads_of
from support.switched import assert_left_alone, assert_served_exactly, assert_switched
from torch.nn.functional import interpolate

import mylib
from mylib._torch import TorchDispatchMode
from mylib.compat.checking import mismatch
from mylib.compat.clients.transformers._deferred import with_deferred_resizes
from scenes.models import ellipses, sam_pipeline

FLIPS = 1e-4
SIZES = [(75, 101), (20, 17)]


def processor(name):
    """Built without its constructor, since some download files."""
    kind = getattr(importlib.import_module("transformers"), name, None) or pytest.skip("an older transformers")
    built = object.__new__(kind)
    built.size, built.pad_size = {"shortest_edge": 40, "longest_edge": 64}, {"height": 64, "width": 64}
    return built


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.name())
        return operator(*args, **(kwargs or {}))


def outputs(name="", dtype=torch.float32):
    masks = (ellipses(40, 32, 9).view(2, 20, 32, 32) + torch.rand(2, 20, 32, 32)).to(dtype)
    classes = 4 * torch.randn(2, 20, 5, dtype=dtype)
    queries = {"class_queries_logits": classes, "masks_queries_logits": masks, "patch_offsets": None}
    sam3 = {"pred_logits": classes[..., 0], "pred_boxes": torch.rand(2, 20, 4), "presence_logits": None}
    logits = classes if "Detr" in name else masks
    return SimpleNamespace(**queries, **sam3, logits=logits, pred_masks=masks, semantic_seg=masks[:, :1])


QUERY_FAMILIES = ["Mask2Former", "MaskFormer", "OneFormer", "Eomt", "Detr", "ConditionalDetr"]


@pytest.mark.parametrize("family", [*QUERY_FAMILIES, "Segformer", "Beit", "DPT", "MobileViT", "MobileNetV2"])
def test_semantic_maps_need_no_scores_at_full_size(family):
    process, given = processor(f"{family}ImageProcessor").post_process_semantic_segmentation, outputs(family)
    if family == "Eomt":
        given.patch_offsets = [(0, 0, 40), (1, 0, 40)]
        process = functools.partial(process, size={"shortest_edge": 40, "longest_edge": None})
    assert_switched("semantic", lambda: process(given, SIZES), FLIPS)
    with mylib.accelerate(), Operators() as operators:
        process(given, [SIZES[0]] * 2)
    assert "mylib::resize_argmax" in operators.names and "aten::argmax" not in operators.names


def test_semantic_maps_with_other_options():
    process, given = processor("SegformerImageProcessor").post_process_semantic_segmentation, outputs()
    assert_left_alone("without target sizes", lambda: process(given))
    if "return_segmentation_scores" in inspect.signature(process).parameters:
        assert_switched("semantic", lambda: process(given, SIZES, return_segmentation_scores=True), FLIPS)


@pytest.mark.parametrize("task", ["semantic", "instance", "panoptic"])
def test_maps_from_16_bit_outputs(task):
    process = getattr(processor("Mask2FormerImageProcessor"), f"post_process_{task}_segmentation")
    options = {"target_sizes": SIZES} | ({"label_ids_to_fuse": {0}} if task == "panoptic" else {})
    given = outputs(dtype=torch.bfloat16)
    assert_served_exactly(task, lambda given: process(given, **options), given, flips=FLIPS)


@pytest.mark.parametrize("family", ["Mask2Former", "MaskFormer"])
@pytest.mark.parametrize(
    "options",
    [{}, {"threshold": 0.0}, {"threshold": 2}, {"target_sizes": None}, {"target_sizes": [(3, 4)] * 2}]
    + [{name: True} for name in ("return_binary_maps", "return_coco_annotation")],
    ids=str,
)
def test_instances(family, options):
    process, given = processor(f"{family}ImageProcessor").post_process_instance_segmentation, outputs()
    found = assert_switched("instance", lambda: process(given, **{"target_sizes": SIZES, **options}), FLIPS)
    assert bool(found[0]["segments_info"]) == (options != {"threshold": 2})


@pytest.mark.parametrize(
    "name", ["EomtImageProcessor", "VideomtVideoProcessor", "Sam3ImageProcessor", "RfDetrImageProcessor"]
)
def test_instances_of_other_families(name):
    process, given = processor(name).post_process_instance_segmentation, outputs(name)
    assert_switched("instance", lambda: process(given, threshold=0.6, target_sizes=SIZES), FLIPS)


@pytest.mark.parametrize("family", QUERY_FAMILIES)
@pytest.mark.parametrize("threshold", [0.7, 1.0])
def test_panoptic_maps(family, threshold):
    process, given = processor(f"{family}ImageProcessor").post_process_panoptic_segmentation, outputs(family)
    options = {"stuff_classes": [0, 2]} if family == "Eomt" else {"label_ids_to_fuse": {0, 2}}
    options |= {"threshold": threshold, "target_sizes": SIZES}
    if threshold < 1:
        found = assert_switched(
            "panoptic" if family == "Eomt" else "segments", lambda: process(given, **options), FLIPS
        )
        assert len(found[0]["segments_info"]) > 2
    elif "Detr" not in family:
        assert_switched("panoptic", lambda: process(given, **options))


@pytest.mark.parametrize("name", ["SamImageProcessor", "Sam2ImageProcessor", "Sam2VideoVideoProcessor"])
@pytest.mark.parametrize("binarize", [True, False])
def test_the_masks_of_prompts(name, binarize):
    process, logits = processor(name).post_process_masks, outputs().pred_masks.view(2, 10, 2, 32, 32)
    options = {"reshaped_input_sizes": torch.tensor([(48, 64), (64, 54)]), "pad_size": {"height": 64, "width": 64}}
    options |= {"original_sizes": np.array(SIZES), "binarize": binarize, "mask_threshold": 0.3}
    assert_switched("post_process_masks", lambda: process([logits[0], logits[1].numpy()], **options), FLIPS)
    apart = {"apply_non_overlapping_constraints": True} if name == "Sam2ImageProcessor" else {}
    assert_switched("post_process_masks", lambda: process(logits, **options, **apart), FLIPS)


@pytest.mark.parametrize("name", ["SamImageProcessor", "Sam2ImageProcessor"])
@pytest.mark.parametrize("thresholds", [(0.3, 0.8), (0, 0), (0.3, 0.5, 2, 3), (2, 0.8)])
def test_automatic_masks(name, thresholds):
    sam, logits, quality = processor(name), ellipses(24, 100, 20).view(8, 3, 100, 100), torch.rand(8, 3)
    logits[0, 0], logits[0, 1] = -9, 9

    def generate():
        runs, scores, boxes = sam.filter_masks(logits, quality, (130, 100), [0, 30, 100, 130], *thresholds)
        return runs, scores, boxes, sam.post_process_for_mask_generation(runs, scores, boxes, 0.7)

    assert bool(assert_switched("filter_masks", generate)[0]) == (thresholds[0] < 1)


@pytest.mark.parametrize("least_stability", [0.5, 1.0])
def test_filtering_masks_does_not_read_for_each(least_stability):
    logits, quality = ellipses(96, 32, 20).view(32, 3, 32, 32), 0.7 + 0.3 * torch.rand(32, 3)
    filter_masks = functools.partial(
        processor("SamImageProcessor").filter_masks, stability_score_thresh=least_stability
    )
    rest = (32, 32), [0, 0, 32, 32]
    expected = reads_of(lambda: filter_masks(logits, quality, *rest))
    with mylib.accelerate():
        assert reads_of(lambda: filter_masks(logits, quality, *rest)) <= min(expected + 1, 9)
    assert_served_exactly("filter_masks", lambda *halves: filter_masks(*halves, *rest)[1:], logits.bfloat16(), quality)


def test_the_mask_generation_pipeline_stores_no_logits_at_full_size(monkeypatch):
    pipeline, image = sam_pipeline(4, num_hidden_layers=0), Image.new("RGB", (90, 80))
    pipeline.model.get_image_embeddings = lambda pixels: torch.zeros(1, 256, 64, 64)

    def generate():
        return pipeline(image, points_per_crop=2, points_per_batch=2, pred_iou_thresh=0.8, output_bboxes_mask=True)

    assert len(assert_switched("MaskGenerationPipeline", generate, FLIPS)["masks"]) > 2
    resize_masks, dtypes = mylib.ops.resize_masks, set()
    monkeypatch.setattr(mylib.ops, "resize_masks", lambda *args: dtypes.add((got := resize_masks(*args)).dtype) or got)
    with mylib.accelerate():
        generate()
    assert dtypes == {torch.bool}


@pytest.mark.parametrize("shape", [(9,), (4, 3), (4, 1)])
def test_point_sampling(shape):
    from transformers.models.mask2former.modeling_mask2former import sample_point

    leaves = torch.randn(3, 2, 7, 8, requires_grad=True), (1.2 * torch.rand(3, *shape, 2) - 0.1).requires_grad_()

    def sample(**options):
        values = sample_point(*leaves, add_dim=True, **options)
        return values, torch.autograd.grad(values.sin().sum(), leaves)

    assert_switched("point sampling", lambda: sample(align_corners=False))
    assert_left_alone("other options", lambda: sample(align_corners=True))
    assert_left_alone("other options", lambda: sample(align_corners=False, padding_mode="border"))


def test_sampling_under_autocast_gives_float32():
    from transformers.models.mask2former import modeling_mask2former as module

    maps, points = torch.randn(3, 2, 7, 8).bfloat16(), torch.rand(3, 9, 2)
    sample = functools.partial(module.sample_point, align_corners=False)
    assert assert_served_exactly("point sampling", sample, maps, points).dtype == torch.float32
    value, weights = torch.randn(2, 6, 2, 3).bfloat16(), torch.rand(2, 4, 2, 1, 3).bfloat16()
    arguments = value, [(2, 3)], torch.rand(2, 4, 2, 1, 3, 2), weights
    assert (
        assert_served_exactly("attention", module.multi_scale_deformable_attention, *arguments).dtype == torch.float32
    )


@pytest.mark.parametrize("module", ["models.mask2former.modeling_mask2former", "loss.loss_rf_detr"])
def test_the_pairwise_cross_entropy(module):
    cross_entropy = pytest.importorskip(f"transformers.{module}").pair_wise_sigmoid_cross_entropy_loss
    labels = torch.rand(4, 300).round()
    logits = 20 * torch.cat([labels - 0.5, torch.randn(3, 300)])
    assert_switched(f"{module}.pair_wise", lambda: cross_entropy(logits, labels))
    assert assert_served_exactly("pair_wise", cross_entropy, logits.bfloat16(), labels).diagonal().abs().max() < 1e-4


def test_the_losses_of_mask2former():
    from transformers.models.mask2former.modeling_mask2former import Mask2FormerConfig, Mask2FormerLoss

    criterion, given = Mask2FormerLoss(Mask2FormerConfig(num_labels=4, train_num_points=200), {}), outputs()
    logits, truth = given.pred_masks.requires_grad_(), [(ellipses(count, 50, 1) > 0).float() for count in (5, 2)]

    def step():
        torch.manual_seed(1)
        losses = criterion(logits, given.class_queries_logits, truth, [torch.arange(5) % 4, torch.arange(2)])
        return losses, torch.autograd.grad(sum(losses.values()), logits)

    assert_switched("pair_wise_sigmoid_cross_entropy_loss", step)
    logits = logits.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu"), mylib.accelerate(check=True, strict=True) as handle:
        step()
    assert handle.calls["point sampling"] and not handle.differences


def resize(maps, size=(9, 14), **options):
    return interpolate(maps, size, mode="bilinear", **options)


def written_to(maps):
    resized = resize(maps)
    resized *= 2
    return resized > 1, resized[0].argmax(0)


USES = {
    "values": lambda maps: resize(maps),
    "three resizes": lambda maps: resize(resize(resize(maps), (5, 6)), (11, 7)) > 0,
    "a crop": lambda maps: resize(maps)[..., 2:-1, 3:99],
    "two crops": lambda maps: resize(resize(maps)[..., 1:, :9])[..., :4, 2:] > 0,
    "every other pixel": lambda maps: resize(maps)[..., ::2, :] > 0,
    "no pixel": lambda maps: resize(maps)[..., :0, :] > 0,
    "a row": lambda maps: resize(maps)[1, -1, 3],
    "argmax": lambda maps: [resize(maps).argmax(dim) for dim in (None, 0, 1, 2, -3, -1)],
    "argmax that keeps its dimension": lambda maps: torch.argmax(resize(maps), dim=1, keepdim=True),
    "a threshold for each map": lambda maps: resize(maps) > maps[..., :1, :1],
    "in a list, by keyword": lambda maps: torch.cat(tensors=[resize(maps), resize(-maps)]),
    "a write": written_to,
    "a sigmoid": lambda maps: [(kept := resize(maps)).sigmoid(), kept],
    "aligned corners": lambda maps: resize(maps, align_corners=True),
    "antialiasing": lambda maps: (resize(maps, antialias=True), resize(maps, (9, 3), antialias=True)),
    "a factor": lambda maps: resize(maps, None, scale_factor=1.7),
    "a gradient": lambda maps: torch.autograd.grad(resize(maps).sigmoid().sum(), maps),
    "its shape": lambda maps: (resize(maps).shape, len(resize(maps)[0]), resize(maps).is_contiguous()),
}


@pytest.mark.parametrize("use", USES)
def test_a_deferred_resize_serves_any_use(use):
    maps = torch.randn(2, 3, 5, 6, requires_grad=True)
    with mylib.accelerate(), Operators() as operators:
        got = with_deferred_resizes(lambda: USES[use](maps))
    assert mismatch(got, USES[use](maps)) is None
    assert any(name.startswith("mylib::") for name in operators.names) == (use not in ("aligned corners", "a factor"))
