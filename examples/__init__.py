"""Programs that show mylib at work. Run one as `python -m examples.undo_warp`."""
