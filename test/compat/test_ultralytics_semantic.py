"""YOLO26-sem's labels under the switch."""

from importlib.util import find_spec

import pytest
import torch
from support.switched import assert_left_alone, assert_switched
from support.yolo import ultralytics_module

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")


@pytest.fixture(scope="module", params=[5, 1], ids=["5 classes", "1 class"])
def model(request):
    wrapper = ultralytics_module("models").YOLO("yolo26n-sem.yaml")
    wrapper.model = type(wrapper.model)("yolo26n-sem.yaml", nc=request.param, verbose=False)
    wrapper.model.args, wrapper.model.task = ultralytics_module("cfg").get_cfg(), wrapper.task
    # Random weights give one class everywhere.
    wrapper.model.model[-1].register_forward_hook(lambda module, inputs, scores: varied(scores))
    return wrapper


def varied(scores):
    return torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))


def photo(height, width):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()


@pytest.mark.parametrize("classes", [None, [3, 0]])
def test_a_prediction_has_the_same_labels(model, classes):
    for source in ([photo(135, 240)], [photo(101, 67), photo(30, 41)], torch.rand(1, 3, 64, 96)):

        def predict(source=source):
            results = model.predict(source, imgsz=96, classes=classes, device="cpu", verbose=False)
            return [vars(result) | {"speed": None} for result in results]

        found = assert_switched("SemanticSegmentationPredictor", predict, flips=1e-4)
        assert len(found[0]["semantic_mask"].data.unique()) > 1


def test_a_validation_has_the_same_labels_and_exported_labels_are_left_alone():
    validator = object.__new__(ultralytics_module("models.yolo.semantic").SemanticSegmentationValidator)
    validator.nc, validator._semantic_target_shape, scores = 19, (61, 90), torch.randn(3, 19, 8, 12)
    assert_switched("SemanticSegmentationValidator", lambda: validator.postprocess((scores, None)), flips=1e-4)
    assert_left_alone("gives labels", lambda: validator.postprocess(scores.argmax(1)))
