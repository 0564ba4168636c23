"""Saves a small TorchScript model that uses mylib, for run_scripted.cpp."""

import argparse

import torch
from torch import Tensor, nn

from mylib import ops


class PoolBestBoxes(nn.Module):
    def forward(self, features: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.roi_align(features, [boxes[ops.nms(boxes, scores, 0.5)]], 7)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    if not hasattr(torch.jit, "script"):
        parser.error(f"torch {torch.__version__} has no TorchScript; docs/export.md shows torch.export and AOTInductor")
    torch.jit.script(PoolBestBoxes()).save(path)  # noqa: TID251
