"""Random shapes for each operator, to find the calls on which mylib loses to the reference."""
