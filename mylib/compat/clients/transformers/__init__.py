"""Hugging Face transformers: sampling in its models, and the masks of its image processors."""

from mylib.compat.clients.transformers import _sampling  # noqa: F401
