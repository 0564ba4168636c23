"""supervision: the overlaps of boxes and masks, and the NMS behind `Detections.with_nms`."""

from mylib.compat.clients.supervision import _boxes, _masks, _oriented  # noqa: F401

OLDEST_RELEASE = "0.33.3"
