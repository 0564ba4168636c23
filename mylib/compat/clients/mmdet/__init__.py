"""mmdetection: the parts that are written in Python. Those of mmcv are in `mylib.compat.extensions`."""

from mylib.compat.clients.mmdet import _boxes_and_masks, _dynamic_k, _hungarian  # noqa: F401

OLDEST_RELEASE = "3.3"
