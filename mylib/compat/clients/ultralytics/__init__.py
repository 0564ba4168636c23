"""ultralytics: the box and mask code of YOLO's prediction, validation and training, and the attention of RT-DETR."""

from mylib.compat.clients.ultralytics import _assigner, _attention, _detections, _masks, _nms, _overlaps  # noqa: F401

OLDEST_RELEASE = "8.3.200"
