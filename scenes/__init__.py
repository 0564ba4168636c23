"""What the tests and the benchmarks share: realistic inputs, models that act as if trained, and a gauge of memory."""
