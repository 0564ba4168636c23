.PHONY: bench

# For example: make bench ARGS="nms roi_align --threads 1"
bench: bench-env
	$(PYTHON) -m benchmarks $(ARGS)
