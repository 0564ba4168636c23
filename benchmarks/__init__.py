"""Times mylib beside its peers and checks its results. Run it with `make bench` or `python -m benchmarks`."""
