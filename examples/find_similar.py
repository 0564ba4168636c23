"""Finds and outlines every object in a photo that looks like a marked one.

Windows of several sizes slide over the photo. roi_align pools each one's oriented gradients to 7×7, their correlation
with the marked object's is its score, and nms keeps the best window of each object. connected_components then separates
the object from its surroundings, and encode_rle writes its mask to a COCO file beside the picture. With no arguments it
finds the coins in scikit-image's `coins` photo.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image
from skimage import data

import mylib

sys.path.append(str(Path(__file__).resolve().parent.parent))  # so that this also runs as a script, from anywhere

from examples.similar.outlining import outline
from examples.similar.reading import Box, InputError, read_box, read_photo
from examples.similar.searching import Search, search
from examples.similar.writing import as_coco, draw, save_coco, save_picture

COIN: Box = (190, 25, 242, 77)
MOST_WINDOWS_TO_COMPARE = 300_000  # beyond this, waiting for torchvision takes minutes


def compare_with_torchvision(ours: Search, photo: Image.Image, box: Box, threshold: float, device: torch.device) -> str:
    if find_spec("torchvision") is None:
        return "not installed"
    if ours.windows > MOST_WINDOWS_TO_COMPARE:
        return f"not timed on more than {MOST_WINDOWS_TO_COMPARE:,} windows"
    import torchvision

    theirs = search(torchvision.ops, photo, box, threshold, torch.contiguous_format, device)
    outcome = "the same boxes" if sorted(theirs.boxes.tolist()) == sorted(ours.boxes.tolist()) else "other boxes"
    ratio = theirs.operator_seconds / ours.operator_seconds
    return f"{theirs.operator_seconds * 1e3:6.0f} ms, {outcome}: mylib is {ratio:.1f}× as fast"


def best_device() -> torch.device:
    if torch.cuda.is_available() and not mylib.has_cuda_kernels():
        print("There is a GPU, but this mylib was built without CUDA kernels, so the CPU is used.")
    return torch.device("cuda" if torch.cuda.is_available() and mylib.has_cuda_kernels() else "cpu")


def coco_path(picture: Path) -> Path:
    return picture.parent / f"{picture.stem}.json"


def read_input(options: argparse.Namespace) -> tuple[Image.Image, Box]:
    if not 0 < options.threshold < 1:
        raise InputError(f"--threshold must be between 0 and 1, got {options.threshold}")
    if options.image is None and options.box and Path(options.box[-1]).suffix[1:2].isalpha():
        options.image = Path(options.box.pop())  # --box takes all the words after it
    if options.image is None:
        photo = Image.fromarray(data.coins()).convert("RGB")
        return photo, read_box(options.box, photo) if options.box else COIN
    photo = read_photo(options.image)
    if not options.box:
        raise InputError(f"mark one object of {options.image} with --box LEFT TOP RIGHT BOTTOM")
    if any(path.exists() and path.samefile(options.image) for path in (options.out, coco_path(options.out))):
        raise InputError(f"--out {options.out} would overwrite the photo")
    return photo, read_box(options.box, photo)


def run(options: argparse.Namespace) -> None:
    photo, box = read_input(options)
    device = torch.device("cpu") if options.cpu else best_device()
    found = search(mylib.ops, photo, box, options.threshold, torch.channels_last, device)
    boxes = found.boxes.tolist()
    outlines = [outline(photo, corners) for corners in boxes]
    save_picture(draw(photo, box, found, outlines), options.out)
    name = options.image.name if options.image else "coins.png"
    save_coco(as_coco(photo, name, found, outlines), coco_path(options.out))
    print(f"Found {len(boxes)} object{'s' * (len(boxes) != 1)} like the marked one in {found.windows:,} windows.")
    if options.list:
        for corners, score in zip(boxes, found.scores.tolist(), strict=True):
            print(*(f"{value:6.0f}" for value in corners), f"  score {score:.2f}")
    print(f"Picture: {options.out}")
    print(f"Masks, as COCO JSON: {coco_path(options.out)}")
    if device.type == "cuda":
        print(f"GPU: {torch.cuda.get_device_name(device)}")
    else:
        print(f"Instruction set: {mylib.instruction_set()}, threads: {torch.get_num_threads()}")
    print(f"Time in roi_align and nms\n  mylib       {found.operator_seconds * 1e3:6.0f} ms", flush=True)
    if not options.no_compare:
        print(f"  torchvision {compare_with_torchvision(found, photo, box, options.threshold, device)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="your own photo")
    parser.add_argument("--box", nargs="+", metavar="N", help="the marked object in pixels: left top right bottom")
    parser.add_argument("--threshold", type=float, default=0.6, help="the least correlation (default: %(default)s)")
    out_help = "the picture; the masks go beside it, ending in .json (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path("out/find_similar.png"), help=out_help)
    parser.add_argument("--list", action="store_true", help="print each box and its score")
    parser.add_argument("--no-compare", action="store_true", help="do not time torchvision")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    try:
        run(parser.parse_args(argv))
    except InputError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
