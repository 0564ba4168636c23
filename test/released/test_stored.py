"""What users stored with a release opens, and gives the results that it gave."""

import io
import json
import re
import zipfile

import pytest
import torch
from records import all_records
from support import torchscript

from mylib import _upgrade, ops
from released import RELEASES, store


def for_files(pattern):
    paths = [path for folder in RELEASES for path in sorted(folder.glob(pattern))]
    assert paths, pattern
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def assert_gives_the_stored_result(model, path):
    inputs, expected = torch.load(path.with_name("calls.pt"))[path.name]
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs), expected)


def require_a_torch_that_reads(path):
    written_by = json.loads(path.with_name("surface.json").read_text())["torch"]
    if torch.__version__ < written_by:
        pytest.skip(f"torch does not read the graphs of the later torch {written_by}")


@for_files("*.pickled.pt")
def test_pickled_modules(path):
    if path.name.startswith(("program", "backward", "Recurrent")):
        require_a_torch_that_reads(path)
    assert_gives_the_stored_result(torch.load(path, weights_only=False), path)


@for_files("*.scripted.pt")
def test_scripted_modules(path, tmp_path):
    assert _upgrade.main([str(path), str(tmp_path / "upgraded.pt")]) == 0
    assert_gives_the_stored_result(torchscript.load(tmp_path / "upgraded.pt"), path)
    if path.parts[-2:] != ("format_2", "MultiScaleRoIAlign.scripted.pt"):  # the one file that needs the upgrade
        assert_gives_the_stored_result(torchscript.load(path), path)


def test_the_upgrade_overwrites_nothing_and_names_a_wrong_file(tmp_path, capsys):
    stored, text = RELEASES[0] / "RoIAlign.scripted.pt", tmp_path / "notes.txt"
    text.write_text("mine")
    for paths, message in {
        (stored, text): "File exists",
        (text, tmp_path / "new.pt"): "notes.txt is not a whole",
    }.items():
        with pytest.raises(SystemExit):
            _upgrade.main([str(path) for path in paths])
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [text] and text.read_text() == "mine"


@pytest.mark.parametrize("name", store.modules())
def test_what_this_release_scripts_loads_again(name):
    module, inputs = store.modules()[name]
    saved = io.BytesIO(torchscript.script(module).save_to_buffer())
    torch.testing.assert_close(torchscript.load(saved)(*inputs), module(*inputs))


@pytest.mark.parametrize("name", [name for name, record in all_records().items() if record.is_public])
def test_every_scripted_function_loads_again(name):
    saved = io.BytesIO(torchscript.script(getattr(ops, name)).save_to_buffer())
    assert torchscript.load(saved).forward.schema.returns


def declared_module():
    program, logits, _ = store.declare()
    return program.module(logits)


@for_files("*.state.pt")
def test_state_dicts(path):
    makers = {
        "program": declared_module,
        "Recurrent": store.recurrent,
        "DeformConv2d": lambda: store.modules()["DeformConv2d"][0],
    }
    model = makers[path.name.partition(".")[0]]()
    model.load_state_dict(torch.load(path))
    assert_gives_the_stored_result(model, path)


@for_files("*.exported.pt2")
def test_exported_programs(path):
    require_a_torch_that_reads(path)
    assert_gives_the_stored_result(torch.export.load(path).module(), path)


@for_files("detections.pt")
def test_detections(path):
    stored = torch.load(path)
    assert isinstance(stored["whole"], ops.Detections)
    torch.testing.assert_close(stored["whole"]._asdict(), stored["fields"], rtol=0, atol=0)


@for_files("names.pt")
def test_pickled_functions_and_classes(path):
    stored = torch.load(path, weights_only=False)
    assert stored and all(value is getattr(ops, name) for name, value in stored.items())


@for_files("*.pt*")
def test_stored_files_hold_no_paths(path):
    with zipfile.ZipFile(path) as archive:
        assert [name for name in archive.namelist() if re.search(rb"/[\w.-]+/\w+\.py", archive.read(name))] == []
