"""What a release offered and stored, kept so that later versions can be held to it. See docs/compatibility.md."""

from pathlib import Path

RELEASES = sorted(Path(__file__).parent.glob("format_*"))
