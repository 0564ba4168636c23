"""Hugging Face transformers: sampling in its models, and the masks of its image processors."""

from mylib.compat.clients.transformers import (  # noqa: F401
    _detr_loss,
    _matchers,
    _matching,
    _resizing,
    _rt_detr_loss,
    _sam,
    _sampling,
    _segments,
)

OLDEST_RELEASE = "4.57.1"
