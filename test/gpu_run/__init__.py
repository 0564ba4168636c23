"""All that is worth learning in ten minutes on a GPU. docs/cuda.md describes the command."""
