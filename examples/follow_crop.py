"""Trains a deformable ConvGRU to follow a crop of a photo as it moves over another part of the photo.

The network is told where the crop starts, sees what changes from frame to frame, and says where the crop is.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from skimage.data import astronaut
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

from mylib import layers as L

FRAME, CROP, HIDDEN = 32, 10, 8
CELLS = torch.arange(FRAME // 2) * 2.0 + 0.5  # the centres of the state's cells, in pixels


def declare_tracker() -> nn.Module:
    with L.Program() as step:
        change = L.data("change", [None, 3, FRAME, FRAME])
        state = L.data("state", [None, HIDDEN, FRAME // 2, FRAME // 2])
        seen = L.conv2d(change, HIDDEN, 4, stride=2, padding=1, act="relu")
        update, reset = L.conv2d([seen, state], 2 * HIDDEN, 3, padding=1, act="sigmoid").chunk(2, dim=1)
        candidate = L.deform_conv2d([seen, reset * state], HIDDEN, 3, padding=1, act="tanh")
        new_state = state.lerp(candidate, update)
        belief = L.conv2d(new_state, 1, 3, padding=1).flatten(1).mul(4).softmax(1)
        position = belief @ torch.cartesian_prod(CELLS, CELLS)

    with L.Program() as tracker:
        video = L.data("video", [None, None, 3, FRAME, FRAME])
        start = L.data("start", [None, 2])
        rows, columns = ((-((start[:, axis, None] - CELLS) ** 2) / 16).exp() for axis in (0, 1))
        first_state = L.conv2d(columns[:, None, None, :].mul(rows[:, None, :, None]), HIDDEN, 1, act="tanh")
        changes = video.diff(dim=0, prepend=video[:1]).abs()
        track, _ = L.recurrent(step.module(position, new_state), changes, first_state)
    return tracker.module(track)


def random_videos(photo: Tensor, count: int, length: int) -> tuple[Tensor, Tensor]:
    """Videos [length, count, 3, FRAME, FRAME], and the crop's centre (y, x) in each frame."""

    def cut(size: int) -> Tensor:
        y, x = (int(torch.randint(limit - size, ())) for limit in photo.shape[1:])
        return photo[:, y : y + size, x : x + size]

    room = FRAME - CROP
    path = torch.randint(room, (count, 2)) + torch.arange(length)[:, None, None] * torch.randint(-3, 4, (count, 2))
    corners = room - (path % (2 * room) - room).abs()  # bounces off the edges
    videos = torch.stack([cut(FRAME) for _ in range(count)]).repeat(length, 1, 1, 1, 1)
    for index in range(count):
        crop = cut(CROP)
        for t, (y, x) in enumerate(corners[:, index].tolist()):
            videos[t, index, :, y : y + CROP, x : x + CROP] = crop
    return videos, corners + (CROP - 1) / 2


def draw(videos: Tensor, track: Tensor, path: Path, zoom: int = 4) -> None:
    """A row of frames for each video, with a box where the network believes the crop to be."""
    length, count = track.shape[:2]
    sheet = F.pad(videos / 4 + 0.5, (0, 1, 0, 1), value=1).permute(1, 3, 0, 4, 2).reshape(count * (FRAME + 1), -1, 3)
    picture = Image.fromarray(sheet.mul(255).byte().numpy())
    picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
    for t in range(length):
        for index, (y, x) in enumerate((track[t] - (CROP - 1) / 2).tolist()):
            left, top = (t * (FRAME + 1) + x) * zoom, (index * (FRAME + 1) + y) * zoom
            ImageDraw.Draw(picture).rectangle((left, top, left + CROP * zoom, top + CROP * zoom), outline="lime")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("out/follow_crop.png"))
    options = parser.parse_args()
    torch.manual_seed(0)

    photo = (F.avg_pool2d(torch.from_numpy(astronaut()).permute(2, 0, 1) / 255, 2) - 0.5) * 4
    training, held_out = photo.chunk(2, dim=2)
    tracker = declare_tracker()
    optimizer = torch.optim.Adam(tracker.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in (progress := trange(options.steps)):
        videos, centres = random_videos(training, count=8, length=6)
        loss = (tracker(videos, centres[0]) - centres).norm(dim=-1).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(tracker.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(error=f"{loss:.2f}", refresh=False)

    videos, centres = random_videos(held_out, count=64, length=8)
    with torch.no_grad():
        track = tracker(videos, centres[0])
    error, standing_still = ((guess - centres).norm(dim=-1).mean() for guess in (track, centres[0]))
    print(f"mean error on the other half of the photo: {error:.2f} pixels; standing still: {standing_still:.2f} pixels")
    draw(videos[:, :5], track[:, :5], options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
