"""Every release of ultralytics keeps its own results. `make test-older-ultralytics` runs this on older ones too."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.probes import import_patched_modules, run_probes
from support.released_code import assert_the_table_has
from support.switched import assert_switched
from support.yolo import ultralytics_module

import mylib

ultralytics_module("cfg")
ultralytics = sys.modules["ultralytics"]
RELEASE = tuple(map(int, ultralytics.__version__.split(".")[:3]))
covered = pytest.mark.skipif(RELEASE < (8, 3, 200), reason="this release is not covered")


@covered
def test_whatever_the_release_has_is_switched():
    import_patched_modules("ultralytics")
    with mylib.accelerate() as handle:
        passed, failed = run_probes(handle, "ultralytics")
        assert_the_table_has("ultralytics")
    assert len(passed) > 10
    left = {label.rpartition(".")[2] for label, reason in failed.items() if reason != "this version lacks it"}
    assert left == (set() if RELEASE >= (8, 4) else {"process_mask", "process_mask_native"}), failed


@pytest.mark.filterwarnings("ignore::mylib.compat.OutOfReachWarning")
def test_a_box_that_meets_no_other():
    """Releases before 8.3.200 stop there, and keep all the rest."""
    from ultralytics.utils.nms import TorchNMS

    arguments = torch.tensor([[50.0, 50, 60, 60], [0, 0, 9, 9], [0, 0, 9, 8]]), torch.tensor([0.9, 0.8, 0.7]), 0.5
    expected = TorchNMS.nms(*arguments).tolist()
    with mylib.accelerate() as handle:
        assert TorchNMS.nms(*arguments).tolist() == expected
    assert bool(handle.calls) == (expected == [0, 1])


@covered
def test_nms_leaves_the_prediction_as_the_release_does():
    from ultralytics.utils.nms import non_max_suppression

    def suppress():
        head = prediction.clone()
        return non_max_suppression(head, multi_label=True, max_time_img=1e9), head

    prediction = torch.cat([40 * torch.rand(2, 4, 200), torch.rand(2, 3, 200)], 1)
    assert_switched("non_max_suppression", suppress)


@covered
def test_fast_nms_at_the_threshold():
    from ultralytics.utils.nms import TorchNMS

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3]])
    assert_switched("fast_nms", lambda: TorchNMS.fast_nms(boxes, torch.tensor([0.9, 0.8]), 0.75))


@pytest.mark.skipif(RELEASE < (8, 4), reason="it gives masks of floats, and keeps its own code")
@pytest.mark.parametrize("upsample", [False, True])
def test_masks(upsample):
    from ultralytics.utils.ops import process_mask

    corners = 30 * torch.rand(5, 2)
    arguments = torch.randn(4, 16, 16), torch.randn(5, 4), torch.cat([corners, corners + 9 + 20 * torch.rand(5, 2)], 1)
    assert_switched("process_mask", lambda: process_mask(*arguments, (64, 64), upsample))


@covered
def test_the_assigner_on_boxes_of_every_size():
    from ultralytics.utils.tal import TaskAlignedAssigner

    steps = torch.arange(4.0, 128, 8)
    points, centres = torch.cartesian_prod(steps, steps).flip(1), 32 + 64 * torch.rand(2, 12, 2)
    halves, reach = 1 + 24 * torch.rand(2, 12, 2) ** 2, 4 + 20 * torch.rand(2, len(points), 4)
    predicted = torch.rand(2, len(points), 3), torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2), points
    truth = torch.randint(3, (2, 12, 1)).float(), torch.cat([centres - halves, centres + halves], 2)
    assigner = TaskAlignedAssigner(10, 3, 0.5)
    assert_switched("TaskAlignedAssigner", lambda: assigner(*predicted, *truth, torch.ones(2, 12, 1))[2])


EDITED = """
import torch, mylib
from ultralytics.utils.nms import non_max_suppression
handle = mylib.accelerate()
print(len(non_max_suppression(torch.tensor([[9.0, 9, 4, 4, 0.9], [30, 30, 1, 1, 0.8]]).T[None])[0]), *handle.calls)
"""


@pytest.mark.subprocess
@pytest.mark.skipif(RELEASE < (8, 4, 100), reason="once is enough")
def test_an_edit_of_the_installed_file_counts(tmp_path):
    package = Path(ultralytics.__file__).parent
    record = f"ultralytics-{importlib.metadata.version('ultralytics')}.dist-info"
    for folder in (package.name, record):
        shutil.copytree(package.parent / folder, tmp_path / folder)
    path, start = tmp_path / "ultralytics/utils/nms.py", "    assert 0 <= conf_thres"
    small_boxes_go = "    prediction[:, 4:] *= prediction[:, 2:4].amin(1, keepdim=True) >= 2\n"
    path.write_text(path.read_text("utf-8").replace(start, small_boxes_go + start), "utf-8")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}){EDITED}"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(mylib.__file__).parents[1], capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["1 torchvision::nms"], done.stderr
    assert "ultralytics/utils/nms.py has been edited" in done.stderr
