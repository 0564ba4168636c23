"""ultralytics: the box and mask code of YOLO's prediction, validation and training, and the attention of RT-DETR."""

from mylib.compat.clients.ultralytics import (  # noqa: F401
    _assembly,
    _assigner,
    _attention,
    _detections,
    _detr_loss,
    _losses,
    _mask_loss,
    _masks,
    _nms,
    _overlaps,
    _semantic,
)

OLDEST_RELEASE = "8.3.200"
