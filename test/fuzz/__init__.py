"""Seeded hostile calls of every operator, built from the records' samples. See docs/reliability.md."""
