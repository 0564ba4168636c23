.PHONY: bench bench-shapes bench-cores

# For example: make bench ARGS="nms roi_align --threads 1"
bench: bench-env
	$(PYTHON) -m benchmarks $(ARGS)

# Random shapes for each operator, and the worst ratios to the reference.
bench-shapes: bench-env
	$(PYTHON) -m benchmarks.shapes $(ARGS)

# A model of the speed-up on 16 and 64 cores.
bench-cores: bench-env
	$(PYTHON) -m benchmarks.cores $(ARGS)
