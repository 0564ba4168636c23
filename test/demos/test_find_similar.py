"""The demo: what it finds, which photos it reads, and what it says when it cannot."""

import json
import re

import numpy as np
import pycocotools.mask
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from scipy import ndimage
from skimage import data, filters, io, measure, segmentation

import mylib
from examples import find_similar
from examples.similar import searching

COINS = Image.fromarray(data.coins())
TOP_ROW = COINS.crop((0, 0, 384, 92))  # six coins, the marked one among them
BOX = [str(value) for value in find_similar.COIN]


@pytest.fixture
def demo(tmp_path, capsys):
    """Runs the demo; gives what it printed and the boxes that it listed."""

    def run(*arguments):
        find_similar.main(["--cpu", "--list", "--out", str(tmp_path / "found.png"), *map(str, arguments)])
        printed = capsys.readouterr().out
        return printed, np.array([line.split()[:4] for line in printed.splitlines() if " score " in line], float)

    return run


def true_coins():
    """Each coin's region, by a watershed between dark and bright pixels, which shares nothing with the demo."""
    grey = data.coins()
    bright = segmentation.watershed(filters.sobel(grey), (grey < 30) + 2 * (grey > 150)) == 2
    return [
        region for region in measure.regionprops(measure.label(ndimage.binary_fill_holes(bright))) if region.area > 500
    ]


def written_masks(folder):
    coco = COCO(folder / "found.json")
    return np.array([coco.annToMask(annotation) for annotation in coco.dataset["annotations"]], bool)


def test_the_device_finds_the_cpus_coins(device):
    found, on_cpu = (
        searching.search(mylib.ops, TOP_ROW, find_similar.COIN, 0.6, torch.channels_last, torch.device(place))
        for place in (device, "cpu")
    )
    assert len(found.boxes) == 6 and sorted(found.boxes.tolist()) == sorted(on_cpu.boxes.tolist())


@pytest.mark.parametrize(("gpu", "kernels", "expected"), [(1, 1, "cuda"), (1, 0, "cpu"), (0, 1, "cpu")])
def test_uses_a_gpu_that_mylib_was_built_for(monkeypatch, gpu, kernels, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(mylib, "has_cuda_kernels", lambda: kernels)
    assert find_similar.best_device().type == expected


def test_finds_each_of_the_24_coins_once(demo, tmp_path):
    printed, boxes = demo()
    centres = np.array([coin.centroid[::-1] for coin in true_coins()])
    distances = np.linalg.norm((boxes[:, None, :2] + boxes[:, None, 2:]) / 2 - centres, axis=2)
    assert distances.shape == (24, 24) and ((distances < 7).sum(0) == 1).all()
    assert re.search(r"Found 24 objects like the marked one in \d\d,\d\d\d windows", printed)
    assert f"Instruction set: {mylib.instruction_set()}" in printed
    assert re.search(r"mylib +\d+ ms\n +torchvision +\d+ ms, the same boxes", printed)
    picture = np.array(Image.open(tmp_path / "found.png"))
    left, top, right, _ = (2 * boxes[-1]).astype(int)
    assert (picture[top - 1 : top + 3, (left + right) // 2] == (0, 255, 0)).all(-1).any()


def test_outlines_each_coin_and_writes_its_mask(demo, tmp_path):
    demo("--no-compare")
    masks = written_masks(tmp_path)
    assert masks.shape == (24, 303, 384)
    for coin in true_coins():
        shared = masks[:, coin.coords[:, 0], coin.coords[:, 1]].sum(1)
        assert (shared / (masks.sum((1, 2)) + coin.area - shared)).max() > 0.9
    picture = np.array(Image.open(tmp_path / "found.png"))
    for annotation in json.loads((tmp_path / "found.json").read_text())["annotations"]:
        assert annotation["area"] == pycocotools.mask.area(annotation["segmentation"])
        assert annotation["bbox"] == pycocotools.mask.toBbox(annotation["segmentation"]).tolist()
        x, y, width, height = (2 * int(value) for value in annotation["bbox"])
        assert (picture[y : y + height, x : x + width] == (255, 0, 255)).all(-1).sum() > 2 * (width + height)


def test_tiles_bound_the_features_and_change_no_box(demo, monkeypatch):
    whole_printed, whole = demo("--no-compare")
    sides, gradients = [], searching.oriented_gradients
    monkeypatch.setattr(searching, "TILE_SIDE", 100)
    monkeypatch.setattr(
        searching, "oriented_gradients", lambda part, side: sides.extend(part.size) or gradients(part, side)
    )
    tiled_printed, tiled = demo("--no-compare")
    assert tiled.tolist() == whole.tolist() and tiled_printed.splitlines()[0] == whole_printed.splitlines()[0]
    assert max(sides) < 230


@pytest.mark.parametrize("colours", [["white"] * 2, ["black"] * 2, ["grey"] * 2, ["white", "black"]], ids=str)
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_shapes_of_any_shade_stand_out_from_a_transparent_background(demo, tmp_path, colours, mode):
    photo = Image.new("RGBA", (200, 60), (255, 255, 255, 0))
    for left, colour in zip((10, 110), colours, strict=True):
        for start in (left, left + 50):
            ImageDraw.Draw(photo).ellipse([start, 15, start + 30, 45], colour)
    photo.convert(mode).save(tmp_path / "shapes.png")
    demo(tmp_path / "shapes.png", "--no-compare", "--box", 5, 10, 46, 51)
    alike = np.array(photo.getchannel("A"))[:, : 200 if colours[0] == colours[1] else 100] > 0
    assert (written_masks(tmp_path).any(0)[:, : alike.shape[1]] != alike).sum() < 0.03 * alike.sum()


def turned_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    TOP_ROW.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def with_a_hidden_coin(path):
    photo = TOP_ROW.convert("RGBA").crop((0, 0, 480, 92))
    photo.paste(TOP_ROW.crop((180, 0, 252, 92)), (400, 0))
    photo.putalpha(Image.new("L", TOP_ROW.size, 255).crop((0, 0, 480, 92)))
    photo.save(path)


WRITERS = {
    "grey.png": TOP_ROW.save,
    "colour.jpg": TOP_ROW.convert("RGB").save,
    "print.jpg": TOP_ROW.convert("CMYK").save,
    "palette.gif": TOP_ROW.convert("RGB").quantize(64).save,
    "grey and alpha.png": TOP_ROW.convert("LA").save,
    "transparent.png": with_a_hidden_coin,
    "16 bits.png": Image.fromarray(np.array(TOP_ROW).astype(np.uint16) * 257).save,
    "floats.tiff": Image.fromarray(np.array(TOP_ROW, np.float32) / 255).save,
    "turned.jpg": turned_by_exif,
    "turned.tiff": lambda path: TOP_ROW.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={0x0112: 6}),
    "damaged exif.png": lambda path: TOP_ROW.save(path, exif=b"Exif\0\0not a directory"),
    "png by another name.jpg": lambda path: TOP_ROW.save(path, "PNG"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_reads_photos_as_a_viewer_shows_them(demo, tmp_path, name):
    WRITERS[name](tmp_path / name)
    _, boxes = demo(tmp_path / name, "--no-compare", "--box", *BOX)
    np.testing.assert_allclose(np.sort(boxes[:, 0] + boxes[:, 2]) / 2, [44, 100, 155, 215, 276, 334], atol=5)


def with_gaps(marker, dtype=np.float32, scale=1.0, offset=0.0):
    """Measurements that lack a corner, a row through the coins, and single pixels."""
    values = (np.array(TOP_ROW, np.float64) * scale + offset).astype(dtype)
    values[:10, :14] = values[50] = values[3::17, 5::23] = marker
    return Image.fromarray(values)


WITH_GAPS = {
    "-9999": with_gaps(-9999).save,
    "-9999 beside a wide range": with_gaps(-9999, scale=257).save,
    "-32768 in integers": with_gaps(-32768, np.int32, 4, -100).save,
    "the least float": with_gaps(np.finfo(np.float32).min, scale=1 / 255).save,
    "netCDF's": with_gaps(9.96921e36).save,
    "NaN in kelvins": with_gaps(np.nan, scale=0.02, offset=280).save,
    "infinity": with_gaps(-np.inf, offset=9e4).save,
    "declared": lambda path: with_gaps(-0.1, scale=1e-4).save(path, tiffinfo={42113: "-0.1"}),
    "undeclared 65535": with_gaps(65535, np.uint16, 4).save,
    "undeclared 0": with_gaps(0, np.uint16, 1, 30_000).save,
}


@pytest.mark.parametrize("name", WITH_GAPS)
def test_missing_measurements_leave_the_masks_as_they_are(demo, tmp_path, name):
    masks = []
    for write in (TOP_ROW.save, WITH_GAPS[name]):
        write(tmp_path / "scan.tiff")
        assert len(demo(tmp_path / "scan.tiff", "--no-compare", "--box", *BOX)[1]) == 6
        masks.append(written_masks(tmp_path).any(0))
    assert (masks[0] != masks[1]).sum() < 0.04 * masks[0].sum()


@pytest.mark.parametrize(
    ("inside", "outside"), [(5.0, np.nan), (65535, np.arange(200) // 30)], ids=["cut out", "saturated"]
)
def test_flat_objects_are_not_taken_for_gaps(demo, tmp_path, inside, outside):
    y, x = np.mgrid[:60, :200]
    discs = np.hypot(x % 50 - 25, y - 30) < 15
    Image.fromarray(np.where(discs, inside, outside).astype(np.float32)).save(tmp_path / "scan.tiff")
    demo(tmp_path / "scan.tiff", "--no-compare", "--box", 5, 10, 46, 51)
    assert (written_masks(tmp_path).any(0) != discs).sum() < 0.03 * discs.sum()


def test_a_large_photo_gets_boxes_in_its_own_pixels(demo, tmp_path):
    TOP_ROW.resize((3840, 920)).save(tmp_path / "large.jpg")
    _, boxes = demo(tmp_path / "large.jpg", "--no-compare", "--box", *(10 * value for value in find_similar.COIN))
    np.testing.assert_allclose(np.sort(boxes[:, 0] + boxes[:, 2]) / 20, [44, 100, 155, 215, 276, 334], atol=5)
    centres = sorted(ndimage.center_of_mass(mask[::10, ::10])[1] for mask in written_masks(tmp_path))
    np.testing.assert_allclose(centres, [44, 100, 155, 215, 276, 334], atol=3)


def test_a_box_around_the_whole_photo_finds_itself(demo):
    assert demo("--no-compare", "--box", 0, 0, 384, 303)[1].tolist() == [[0, 0, 384, 303]]


@pytest.mark.parametrize("words", [["1", "2", "30", "40.5"], ["1,2,30,40.5"], ["[1,", "2,", "30,", "40.5]"]])
def test_reads_a_box_however_it_is_typed(words):
    assert find_similar.read_box(words, COINS) == (1, 2, 30, 40.5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.png", "cannot read missing.png: No such file"),
        (".", "cannot read .: Is a directory"),
        ("empty.png", "it is empty"),
        ("notes.png", "not in a known image format"),
        ("void.tiff", "every pixel is marked as missing"),
        ("bands.tiff", "bands that Pillow cannot decode"),
        ("phone.jpg", "it is a HEIC photo"),
        ("--box 9 9 40 40 blank.png", "the marked box is blank"),
        ("cut.png", "cannot read cut.png: .*truncated"),
        ("blank.png", "mark one object of blank.png with --box"),
        ("blank.png --box 9 9 40 40", "the marked box is blank"),
        ("row.png --box 9 9 40 40 --out row.png", "would overwrite the photo"),
        ("row.png --box 9 9 40 40 --out found.unknown", "cannot write found.unknown: unknown file extension"),
        ("--box 1 2 3", "four numbers"),
        ("--box 190 25 52 52", "left < right"),
        ("--box nan 0 50 50", "left < right"),
        ("--box 300 0 400 50", "leaves the photo, which is 384 wide and 303 high"),
        ("--box 0.1 0.1 0.3 0.3", "in pixels"),
        ("--threshold 60", "between 0 and 1, got 60"),
    ],
)
def test_names_the_cause_of_a_failure(demo, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    TOP_ROW.save("row.png")
    Image.new("L", (64, 64), 200).save("blank.png")
    Image.new("F", (64, 64), -9999).save("void.tiff")
    io.imsave("bands.tiff", np.ones((8, 8, 3), np.float32), check_contrast=False)
    (tmp_path / "empty.png").touch()
    (tmp_path / "phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    (tmp_path / "notes.png").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes((tmp_path / "row.png").read_bytes()[:5000])
    with pytest.raises(SystemExit, match=cause):
        demo(*arguments.split())
