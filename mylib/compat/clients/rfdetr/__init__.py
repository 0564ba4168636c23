"""Roboflow's rfdetr package: its masks at the image's size, its deformable attention and its matcher."""

from mylib.compat.clients.rfdetr import _attention, _masks, _matcher  # noqa: F401

OLDEST_RELEASE = "1.13"
