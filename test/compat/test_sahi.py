"""sahi gives exactly its own results under the switch, on each backend."""

import numpy as np
import pytest
from records import Draw
from records._scenes import SCENES
from support.switched import assert_left_alone

import mylib

combine = pytest.importorskip("sahi.postprocess.combine")


@pytest.fixture(params=["numpy", "numba", "torchvision"])
def backend(request):
    from sahi.postprocess import set_postprocess_backend

    pytest.importorskip(request.param)
    set_postprocess_backend(request.param)
    yield
    set_postprocess_backend("auto")


def predictions(scene, count, dtype=np.float32, scale=1.0):
    draw = Draw(count)
    scores = draw.uniform(0, 1, count).round(decimals=2 if scene == "lattice" else 9)
    return np.c_[scale * SCENES[scene](draw, count).numpy(), scores.numpy(), draw.indices(3, count).numpy()].astype(
        dtype
    )


def assert_exactly_the_same(function, *arguments):
    expected = function(*arguments)
    with mylib.accelerate(strict=True) as handle:
        actual = function(*arguments)
    assert any("sahi" in name for name in handle.calls), handle.report()
    assert repr(actual) == repr(expected)  # it shows the order of a dict, and the type of each number


@pytest.mark.parametrize("metric", ["IOU", "IOS"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overlaps_at_the_threshold_and_tied_scores(backend, metric, dtype):
    """Scaled whole numbers put many overlaps within a rounding error of these thresholds."""
    for scale, threshold in [(1, 0.5), (1, 1 / 3), (0.1, 0.5), (0.7, 0.25), (0.3, 1.0), (1, np.float64(1 / 3))]:
        rows = predictions("lattice", 300, dtype, scale)
        for function in (combine.nms, combine.greedy_nmm, combine.batched_nms, combine.batched_greedy_nmm):
            assert_exactly_the_same(function, rows, metric, threshold)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spacing", [0, 50], ids=["crowded", "sparse"])
def test_long_lists_round_as_the_backend_does(backend, dtype, spacing):
    rows = predictions("lattice", 2100, np.float64)
    rows[:, :4] = 0.1 * (rows[:, :4] + spacing * (np.arange(2100) % 4)[:, None])
    assert_exactly_the_same(combine.greedy_nmm, rows.astype(dtype), "IOS", 0.5)
    assert_exactly_the_same(combine.nms, rows.astype(dtype), "IOU", 0.25)


def test_any_layout_and_awkward_rows(backend):
    rows = predictions("piled", 90)
    rows[3, :4], rows[4:6, 4] = rows[3, [2, 3, 0, 1]], np.nan
    rows.flags.writeable = False
    for view in (rows, rows[::2], np.asfortranarray(rows), rows[:1], rows[:0]):
        assert_exactly_the_same(combine.greedy_nmm, view, "IOS", 0.6)


def test_postprocessors(backend):
    from sahi.prediction import ObjectPrediction

    def run(postprocessor):
        rows = (predictions("piled", 40) + np.array([100] * 4 + [0, 0])).tolist()
        found = [ObjectPrediction(row[:4], int(row[5]), "thing", score=row[4]) for row in rows]
        return [(each.bbox.to_xyxy(), each.score.value) for each in postprocessor(0.5, "IOS", False)(found)]

    assert_exactly_the_same(run, combine.GreedyNMMPostprocess)
    assert_exactly_the_same(run, combine.NMSPostprocess)


@pytest.mark.filterwarnings("ignore:mylib leaves")
def test_merging_by_class_runs_a_backend_that_the_user_has_changed(monkeypatch):
    from sahi.postprocess import _numpy_backend, set_postprocess_backend

    rows = predictions("piled", 20)
    set_postprocess_backend("numpy")
    monkeypatch.setattr(_numpy_backend, "greedy_nmm_from_matrix", lambda *_: {0: []})
    with mylib.accelerate():
        merged = combine.batched_greedy_nmm(rows, "IOS", 0.5)
    set_postprocess_backend("auto")
    assert list(merged.values()) == [[], [], []]


def test_what_is_left_to_sahi(backend):
    rows = predictions("piled", 20)
    assert_left_alone("threshold", lambda: combine.nms(rows, "IOS", 0))
    rows[0, 0] = np.nan
    assert_left_alone("NaN", lambda: combine.nms(rows, "IOS", 0.5))
