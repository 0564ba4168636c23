"""Helpers that several folders of tests share."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]
