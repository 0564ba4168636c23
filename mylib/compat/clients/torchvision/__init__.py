"""torchvision: its kernels in the dispatcher, and the functions that it has in Python."""

from mylib.compat.clients.torchvision import _detections, _dispatcher, _masks, _matching, _operators, _overlaps  # noqa: F401

OLDEST_RELEASE = "0.24"
