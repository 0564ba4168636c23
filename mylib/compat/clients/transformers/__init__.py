"""Hugging Face transformers: sampling in its models, and the masks of its image processors."""

from mylib.compat.clients.transformers import _matching, _resizing, _sam, _sampling, _segments  # noqa: F401

OLDEST_RELEASE = "4.57.1"
