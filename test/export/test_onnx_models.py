"""Parts of real models export as one file, which gives the eager result on images of another size."""

import pytest
import torch
from support.exporting import assert_runs_alike, export, for_exporters, in_onnx_runtime, in_openvino
from torch import nn

from mylib import ops

STRIDE = 8


class SegmentationHead(nn.Module):
    """As in YOLO: each cell gives a box, class scores and the coefficients of a mask."""

    def __init__(self):
        super().__init__()
        self.cells, self.prototypes = nn.Conv2d(3, 4 + 3 + 6, STRIDE, STRIDE), nn.Conv2d(3, 6, 4, 4)

    def forward(self, image):
        cells = self.cells(image)[0]
        y, x = torch.meshgrid(torch.arange(cells.shape[1]), torch.arange(cells.shape[2]), indexing="ij")
        centres = torch.stack([x, y], 2).flatten(0, 1) + 0.5
        reach, logits, coefficients = cells.flatten(1).T.split([4, 3, 6], 1)
        boxes = STRIDE * torch.cat([centres - reach[:, :2].exp(), centres + reach[:, 2:].exp()], 1)
        scores, labels = logits.sigmoid().max(1)
        confident = scores > 0.6
        boxes, scores, labels, coefficients = (each[confident] for each in (boxes, scores, labels, coefficients))
        kept = ops.batched_nms(boxes, scores, labels, 0.3)
        masks = ops.assemble_masks(self.prototypes(image)[0], coefficients[kept], boxes[kept], image.shape[2:])
        return boxes[kept], labels[kept], masks


class DecoderLayer(nn.Module):
    """As in Deformable DETR: each query samples two levels around its reference point."""

    def __init__(self):
        super().__init__()
        self.value, self.offsets, self.weights = nn.Linear(16, 16), nn.Linear(16, 24), nn.Linear(16, 12)
        self.norm = nn.LayerNorm(16)

    def forward(self, queries, points, fine, coarse):
        value = self.value(torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2))
        batch, count, _ = queries.shape
        locations = points[:, :, None, None, None] + 0.2 * self.offsets(queries).view(batch, count, 2, 2, 3, 2)
        weights = self.weights(queries).view(batch, count, 2, 6).softmax(3).view(batch, count, 2, 2, 3)
        shapes = [fine.shape[2:], coarse.shape[2:]]
        return self.norm(queries + ops.ms_deform_attn(value.view(batch, -1, 2, 8), shapes, locations, weights))


def images():
    return [(torch.randn(1, 3, *size),) for size in [(48, 64), (72, 40)]]


def decoder_inputs():
    def inputs(count, height, width):
        levels = torch.randn(2, 16, 2 * height, 2 * width), torch.randn(2, 16, height, width)
        return torch.randn(2, count, 16), torch.rand(2, count, 2), *levels

    return [inputs(5, 3, 4), inputs(11, 6, 5)]


@for_exporters
@pytest.mark.parametrize(("model_type", "make_samples"), [(SegmentationHead, images), (DecoderLayer, decoder_inputs)])
def test_one_file_gives_the_eager_result(model_type, make_samples, exporter):
    model, samples = model_type().eval().requires_grad_(False), make_samples()
    assert all(result.any() for sample in samples for result in model(*sample))
    saved = export(model, exporter, *samples)
    for runtime in (in_onnx_runtime, in_openvino):
        assert_runs_alike(runtime(saved), model, *samples)
