import pytest
import torch
from records import all_records, assert_identical, assert_matches, map_tensors
from support import PROJECT_ROOT
from support.memory import peak_bytes
from support.snippets import python_blocks
from support.yolo import ultralytics_module

from mylib import ops
from mylib.ops._definition import definition_of
from scenes.boxes import training_batch
from scenes.ultralytics import as_ultralytics_takes


@pytest.fixture(params=["kernel", "definition"])
def assign(request, device):
    """Assigns one image's anchors, at x = 0, 1, ... on the line y = 0, to boxes given as ranges of x."""
    function = ops.task_aligned_assign if request.param == "kernel" else definition_of("task_aligned_assign")

    def strips(ranges):
        return torch.tensor([[start, -1.0, end, 1] for start, end in ranges]).view(1, -1, 4)

    def call(scores, predicted, truth, **options):
        arguments = {
            "scores": torch.tensor(scores).view(1, -1, 1),
            "boxes": strips(predicted),
            "points": torch.tensor([[x, 0.0] for x in range(len(scores))]),
            "truth": strips(truth),
            "labels": torch.zeros(1, len(truth), dtype=torch.int64),
        }
        matches, weights = function(**map_tensors(lambda tensor: tensor.to(device), arguments | options))
        return matches[0].tolist(), pytest.approx(weights[0].tolist(), abs=1e-6, nan_ok=True)

    return call


def test_weights_follow_the_metric_up_to_the_best_overlap(assign):
    found = assign([0.9, 0.2, 0.8, 0.4, 0.9], [(0, 4)] * 5, [(0, 4)], topk=2)
    assert found == ([-1, -1, 0, 0, -1], [0, 0, 1, 0.5, 0])


def test_equal_metrics_go_to_the_lowest_anchors(assign):
    assert assign([0.5] * 5, [(0.5, 9)] * 5, [(0.5, 9)], topk=2)[0] == [-1, 0, 0, -1, -1]


def test_anchors_outside_a_box_use_up_its_places_for_zeros(assign):
    scores, box = [0.5, 0.5, 0.0, 0.0, 0.5], [(1.5, 9)]
    assert assign(scores, box * 5, box, topk=3)[0] == [-1, -1, -1, -1, 0]
    assert assign(scores, box * 5, box, topk=4)[0] == [-1, -1, 0, -1, 0]
    assert assign(scores, box * 5, box, topk=2**62)[0] == [-1, -1, 0, 0, 0]


def test_a_contested_anchor_goes_to_the_best_overlap_even_without_its_claim(assign):
    truth = [(-0.5, 0.5), (-0.6, 0.6), (-1.5, 1.5)]
    assert assign([0.1, 0.9], [truth[2]] * 2, truth, topk=1)[0] == [2, 2]


def test_a_tiny_box_finds_anchors_within_min_side(assign):
    arguments = [0.5] * 4, [(1.4, 1.6)] * 4, [(1.4, 1.6)]
    assert assign(*arguments)[0] == [-1] * 4
    assert assign(*arguments, min_side=2.0) == ([-1, 0, 0, -1], [0, 1, 1, 0])


def test_final_topk_chooses_among_what_the_contests_left(assign):
    truth = [(-1, 3), (-0.5, 0.5)]
    assert assign([0.9, 0.2, 0.3], [truth[1], truth[0], truth[0]], truth, final_topk=1)[0] == [1, -1, 0]


def test_padding_may_hold_anything(assign):
    padding = {"valid": torch.tensor([[True, False]]), "labels": torch.tensor([[0, -7]])}
    assert assign([0.5, 0.5], [(-1, 1)] * 2, [(-1, 1), (torch.nan, 9)], **padding) == ([0, -1], [1, 0])


def test_without_truth_every_anchor_is_background(assign):
    assert assign([0.5, 0.5], [(-1, 1)] * 2, []) == ([-1, -1], [0, 0])


def test_a_nan_prediction_shows_in_the_weights_of_its_box_alone(assign):
    truth = [(-1, 1.5), (1.5, 3)]
    found = assign([0.5, torch.nan, 0.5], [truth[0], truth[0], truth[1]], truth, topk=1)
    assert found == ([-1, 0, 1], [0, torch.nan, 1])


@pytest.mark.parametrize("box", [(2, 0, 2, 6, 0), (2, 0, 6, 2, 90), (2, 0, 2, 6, -180)])
def test_a_rotated_box_includes_its_edges(box, device):
    points = torch.tensor([[0.0, 0], [1, 3], [3, -3], [3, 3.01]], device=device)
    truth = torch.tensor([[box]], device=device)
    arguments = points.new_ones(1, 4, 1), truth.expand(1, 4, 5), points, truth, truth.new_zeros(1, 1)
    assert ops.task_aligned_assign(*arguments)[0].tolist() == [[-1, 0, 0, -1]]


def test_negative_scores_rank_below_the_anchors_outside(device):
    record = all_records()["task_aligned_assign"]
    for seed in range(8):
        arguments = record.arguments(seed, device=device, count=20) | {"alpha": 1.0}
        arguments["scores"] -= 0.7
        record.assert_matches(record.function(**arguments), record.expected(arguments), arguments, f"seed {seed}")


@pytest.mark.parametrize(("topk", "final_topk"), [(10, None), (7, 1), (13, 3)])
@pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])
def test_agrees_with_ultralytics(rotated, topk, final_topk, device):
    tal = ultralytics_module("utils.tal")
    kind = tal.RotatedTaskAlignedAssigner if rotated else tal.TaskAlignedAssigner
    oracle = kind(topk, num_classes=5, alpha=0.5, beta=6.0, topk2=final_topk)
    for seed in range(3):
        torch.manual_seed(seed)
        batch = training_batch([30, 1, 0, 9], 256, 5, rotated)
        *_, targets, foreground, index = oracle(*as_ultralytics_takes(*batch))
        found = ops.task_aligned_assign(*(t.to(device) for t in batch), topk, 0.5, 6.0, 16.0, final_topk)
        matches, weights = (result.cpu() for result in found)
        assert_matches(weights, targets.sum(2), 1e-4)
        decided = (weights > 0) | (torch.arange(matches.shape[1]) >= topk)  # torch.topk orders zeros as it likes
        assert_identical(matches[decided], index.where(foreground, -1)[decided])
        assert foreground.sum() > 30


def test_memory_follows_anchors_plus_boxes(device):
    batch = [tensor.to(device) for tensor in training_batch([500, 1, 1, 1], 640, 80)]
    assert peak_bytes(lambda: ops.task_aligned_assign(*batch), device) < 8e6


@pytest.mark.parametrize("objects", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_pages_targets_under_autocast_and_without_objects(objects, dtype):
    page = python_blocks((PROJECT_ROOT / "docs/ops/task_aligned_assign.md").read_text())
    setup, _, rest = page.partition("matches, weights =")
    names = {}
    exec(setup, names)
    scores, truth, labels = names["scores"].to(dtype), names["truth"][:, :objects], names["labels"][:, :objects].int()
    with torch.autocast("cpu"):
        matches, weights = ops.task_aligned_assign(scores, names["boxes"], names["points"], truth, labels, topk=2)
        names |= {"scores": scores, "labels": labels, "matches": matches, "weights": weights}
        exec(rest[rest.index("# The targets") : rest.index("torch.testing")], names)
    torch.testing.assert_close(names["targets"], torch.stack([torch.zeros_like(weights), weights], 2))
    assert weights.count_nonzero() == 2 * objects


@pytest.mark.parametrize("anchors", [40, 900])
def test_ties_can_fall_as_in_topk(anchors):
    """Most metrics are 0. torch.topk has one way for short rows and another for long ones."""
    record, differs = all_records()["task_aligned_assign"], False
    for seed in range(12):
        arguments = record.arguments(seed, torch.float64, count=anchors)
        arguments["scores"] *= torch.rand_like(arguments["scores"]) < 8 / anchors
        arguments["points"][:13] = arguments["points"].mean(0)
        found = ops.task_aligned_assign(**arguments, ties_as_topk=True)
        torch.testing.assert_close(found, record.definition(**arguments, ties_as_topk=True))
        differs |= not torch.equal(found[0], ops.task_aligned_assign(**arguments)[0])
    assert differs
