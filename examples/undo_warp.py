"""Trains a small deformable network to undo a known warp of a photo, then applies it to a photo it has not seen.

The first steps are also run on torchvision's operator, from the same start, to compare losses and times.
"""

import argparse
import time
from pathlib import Path

import torch
import torchvision
from PIL import Image, ImageDraw
from skimage import data
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

from mylib import ops

SIDE = 128


class Unwarp(nn.Module):
    """A coarse, learned field of offsets steers a deformable convolution, whose features are mixed back to RGB."""

    def __init__(self, deform_conv: type[nn.Module]) -> None:
        super().__init__()
        self.field = nn.Parameter(torch.zeros(1, 2, 12, 12))
        self.deform = deform_conv(3, 12, 3, padding=1)
        self.to_rgb = nn.Conv2d(12, 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        shift = 8 * F.interpolate(self.field, images.shape[2:], mode="bicubic", align_corners=True)
        offset = shift.repeat(len(images), 9, 1, 1)  # the same (y, x) for all nine taps
        return self.to_rgb(self.deform(images, offset))


def load(pixels: object) -> Tensor:
    """[1, 3, SIDE, SIDE], from -1 to 1."""
    photo = torch.as_tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    side = min(photo.shape[2:])
    return F.interpolate(photo[..., :side, :side], SIDE, mode="bilinear", antialias=True)


def ripple(images: Tensor) -> Tensor:
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    strength = 0.09 * (1 - x**4) * (1 - y**4)  # nothing leaves the frame
    grid = torch.stack([x + strength * torch.sin(7 * y), y + strength * torch.sin(6 * x)], -1)
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), mode="bicubic", align_corners=True)


def train(deform_conv: type[nn.Module], photo: Tensor, steps: int) -> tuple[Unwarp, list[float], float]:
    """The trained network, its loss at each step, and the seconds that a step takes."""
    torch.manual_seed(0)
    network = Unwarp(deform_conv)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02, betas=(0.9, 0.99))
    losses, start = [], time.perf_counter()
    for step in (progress := trange(steps, desc=deform_conv.__module__.partition(".")[0])):
        # Turning the photo and its colours leaves the warp as the only thing worth learning.
        target = photo.rot90(step, (2, 3)).roll(step, 1)
        loss = F.mse_loss(network(ripple(target)), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return network, losses, (time.perf_counter() - start) / steps


def draw(columns: dict[str, Tensor], path: Path, zoom: int = 2) -> None:
    sheet = torch.cat([torch.cat(list(images), 1) for images in columns.values()], 2)
    picture = Image.fromarray(sheet.add(1).mul(127.5).clamp(0, 255).byte().permute(1, 2, 0).numpy())
    picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.BICUBIC)
    for index, title in enumerate(columns):
        ImageDraw.Draw(picture).text((index * SIDE * zoom + 6, 4), title, "white", stroke_width=2, stroke_fill="black")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=400)
    parser.add_argument("--compared-steps", type=count, default=40, help="how many to run on torchvision too")
    parser.add_argument("--output", type=Path, default=Path("out/undo_warp.png"))
    options = parser.parse_args()

    photos = torch.cat([load(data.astronaut()), load(data.chelsea())])
    network, losses, seconds = train(ops.DeformConv2d, photos[:1], options.steps)
    compared = min(options.compared_steps, options.steps)
    _, their_losses, their_seconds = train(torchvision.ops.DeformConv2d, photos[:1], compared)
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, their_losses, strict=False))
    print(f"over {compared} steps the loss differs from torchvision's by at most {gap:.1e} of its value")
    print(f"a step takes {seconds * 1e3:.1f} ms; on torchvision {their_seconds * 1e3:.1f} ms")

    warped = ripple(photos)
    with torch.no_grad():
        restored = network(warped)
    before, after = (F.mse_loss(images[1], photos[1]) for images in (warped, restored))
    print(f"squared error on the unseen photo: {before:.5f} warped, {after:.5f} restored")
    draw({"warped": warped, "restored": restored, "original": photos}, options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
