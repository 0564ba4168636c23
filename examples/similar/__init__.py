"""The parts of find_similar.py: reading the input, searching, outlining, and writing the results."""
