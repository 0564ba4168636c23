"""`provide`, and the provided extension of Deformable DETR."""

import importlib
import subprocess
import sys

import pytest
import torch
from records import ms_deform_attn
from support import PROJECT_ROOT
from support.extensions import restoring_imports
from support.replacements import reads_of
from torch.testing import assert_close

import mylib
from mylib.compat import provide

DETR = "MultiScaleDeformableAttention"
GROUNDING_DINO = "groundingdino.models.GroundingDINO.ms_deform_attn"
GROUNDING_DINO_SOURCE = """
try:
    from groundingdino import _C
except ImportError:
    _C = None

def multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    return "its own"
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages, which holds a Grounding DINO that was installed without its extension."""
    source = tmp_path.joinpath(*GROUNDING_DINO.split(".")).with_suffix(".py")
    source.parent.mkdir(parents=True)
    source.write_text(GROUNDING_DINO_SOURCE)
    (tmp_path / "groundingdino/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with restoring_imports(DETR, "groundingdino"):
        yield tmp_path


@pytest.fixture
def extension(site):
    provide(DETR)
    return importlib.import_module(DETR)


def reference_gradients(value, shapes, locations, weights, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    return list(torch.autograd.grad(ms_deform_attn.reference(leaves[0], shapes, *leaves[1:]), leaves, upstream))


@pytest.mark.parametrize("starts", [[0, 15], [5, 0]], ids=["in order", "in another order"])
def test_the_attention_and_its_gradients(extension, starts):
    value, shapes, locations, weights = ms_deform_attn.problem([(3, 5), (2, 2)]).values()
    pixels = torch.cat([torch.arange(15) + starts[0], torch.arange(4) + starts[1]])

    def stored(tensor):
        return tensor.new_zeros(1, int(pixels.max()) + 1, 2, 8).index_copy(1, pixels, tensor)

    arguments = stored(value), shapes, torch.tensor(starts), locations.double(), weights
    output = extension.ms_deform_attn_forward(*arguments, 64)
    assert_close(output, ms_deform_attn.reference(value, shapes, locations, weights))
    of_value, *others = reference_gradients(value, shapes, locations.double(), weights, output)
    assert_close(extension.ms_deform_attn_backward(*arguments, output, 64), [stored(of_value), *others])


def test_a_sample_exactly_one_pixel_before_the_map_has_no_slope(extension):
    locations = torch.tensor([[-0.125, 0.5], [0.5, -0.25], [-0.0625, 0.5]]).view(1, 1, 1, 1, 3, 2)
    arguments = torch.ones(1, 8, 1, 1), torch.tensor([[2, 4]]), torch.tensor([0]), locations, torch.ones(1, 1, 1, 1, 3)
    assert extension.ms_deform_attn_backward(*arguments, torch.ones(1, 1, 1), 64)[1].flatten().tolist() == [
        0,
        0,
        0,
        0,
        4,
        0,
    ]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_attention_reads_no_value(extension, device):
    value, shapes, locations, weights = ms_deform_attn.problem([(3, 5), (2, 2)]).values()
    arguments = [tensor.to(device) for tensor in (value, shapes, torch.tensor([0, 15]), locations, weights)]
    gradients = []

    def both_passes():
        output = extension.ms_deform_attn_forward(*arguments, 64)
        gradients.extend(extension.ms_deform_attn_backward(*arguments, output, 64))

    assert reads_of(both_passes) == 0
    assert [gradient.shape for gradient in gradients] == [value.shape, locations.shape, weights.shape]


def test_a_level_beyond_the_value_is_refused(extension):
    value, shapes, locations, weights = ms_deform_attn.problem([(3, 5), (2, 2)]).values()
    with pytest.raises(ValueError, match="level_start_index"):
        extension.ms_deform_attn_forward(value, shapes, torch.tensor([0, 16]), locations, weights, 64)


def test_grounding_dino_gets_its_extension_and_a_cpu_path(site):
    provide("groundingdino")
    module, arguments = importlib.import_module(GROUNDING_DINO), ms_deform_attn.problem([(3, 5)]).values()
    assert callable(module._C.ms_deform_attn_backward)
    assert_close(module.multi_scale_deformable_attn_pytorch(*arguments), ms_deform_attn.reference(*arguments))


@pytest.mark.parametrize("force", [False, True])
def test_a_real_extension_is_shadowed_only_on_request(site, force):
    (site / "groundingdino/_C.py").write_text("is_real = True")
    provide("groundingdino", force=force)
    module = importlib.import_module(GROUNDING_DINO)
    assert hasattr(module._C, "is_real") != force
    assert (module.multi_scale_deformable_attn_pytorch.__module__ == GROUNDING_DINO) != force
    with mylib.accelerate() as handle:
        assert ("groundingdino._C" in handle.report()) == force


def test_a_call_that_comes_too_late_is_refused(site):
    (site / f"{DETR}.py").touch()
    importlib.import_module(DETR)
    importlib.import_module(GROUNDING_DINO)
    provide(DETR)
    for name, force in [(DETR, True), ("groundingdino", False)]:
        with pytest.raises(RuntimeError, match="imported already"):
            provide(name, force=force)


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"one of \['mmcv'.*got 'mmdet'"):
        provide("mmdet")


def test_the_report_lists_what_is_provided(site):
    provide(DETR)
    with mylib.accelerate() as handle:
        assert f"Provided by mylib:\n  {DETR}, unless a real one is found\n" in handle.report()
        importlib.import_module(DETR)
        assert f"Provided by mylib:\n  {DETR}\n" in handle.report()


@pytest.mark.subprocess
def test_run_provides_what_is_missing(site):
    (site / "program.py").write_text(f"import {DETR}\nimport {GROUNDING_DINO} as attention\nassert attention._C")
    command = [sys.executable, "-m", "mylib", "run", "--report", site / "program.py"]
    result = subprocess.run(command, cwd=PROJECT_ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert f"Provided by mylib:\n  {DETR}\n  groundingdino._C\n" in result.stdout


def test_undo_gives_the_library_its_own_functions_back(site):
    finders, arguments = list(sys.meta_path), ms_deform_attn.problem([(3, 5)]).values()
    with provide("groundingdino"):
        attend = importlib.import_module(GROUNDING_DINO).multi_scale_deformable_attn_pytorch
        assert isinstance(attend(*arguments), torch.Tensor)
    assert attend(*arguments) == "its own" and sys.meta_path == finders
    with pytest.raises(ImportError):
        importlib.import_module("groundingdino._C")


def test_an_installed_function_that_was_edited_is_not_replaced(site):
    (site / "groundingdino-1.0.dist-info").mkdir()
    (site / "groundingdino-1.0.dist-info/METADATA").write_text("Name: groundingdino\nVersion: 1.0\n")
    (site / "groundingdino-1.0.dist-info/RECORD").write_text(f"{GROUNDING_DINO.replace('.', '/')}.py,sha256=other,1\n")
    provide("groundingdino")
    attend = importlib.import_module(GROUNDING_DINO).multi_scale_deformable_attn_pytorch
    with pytest.warns(mylib.compat.OutOfReachWarning, match="has been edited"):
        assert attend(*ms_deform_attn.problem([(3, 5)]).values()) == "its own"


def test_sam2_gets_the_labels_and_areas_of_components_that_touch_at_corners(site):
    (site / "sam2").mkdir()
    (site / "sam2/__init__.py").touch()
    with restoring_imports("sam2"):
        provide("sam2")
        from sam2 import _C

    masks = torch.tensor([[[[1, 0, 0, 7], [0, 1, 0, 0]]], [[[0, 0, 0, 0], [1, 1, 1, 0]]]], dtype=torch.uint8)
    labels = torch.tensor([[[[1, 0, 0, 2], [0, 1, 0, 0]]], [[[0, 0, 0, 0], [1, 1, 1, 0]]]], dtype=torch.int32)
    areas = torch.tensor([[[[2, 0, 0, 1], [0, 2, 0, 0]]], [[[0, 0, 0, 0], [3, 3, 3, 0]]]], dtype=torch.int32)
    assert_close(_C.get_connected_componnets(masks), [labels, areas])
    with pytest.raises(ValueError, match=r"inputs must have shape \[N, 1, H, W\], got \[2, 2, 4\]"):
        _C.get_connected_componnets(masks[:, 0])
