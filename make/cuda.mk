# docs/cuda.md describes these targets.
.PHONY: stand-in test-cuda-host test-cuda-contract test-cuda-occupancy test-gpu gpu-sanitize
ON_THE_STAND_IN = MYLIB_LIBRARY=build/cuda-host/stand-in/libmylib.so $(PYTHON) -m pytest -q -n 2 -p stand_in.plugin

stand-in: env
	$(PYTHON) test/stand_in/build.py stand-in

test-cuda-host: env
	$(PYTHON) test/stand_in/build.py nvcc stand-in
	MYLIB_LIBRARY=build/cuda-host/nvcc/libmylib.so $(PYTHON) -c "import mylib"
	$(ON_THE_STAND_IN) test/stand_in test/ops --ignore test/ops/nms/test_nms_scale.py $(ARGS)

MULTIPROCESSORS ?= 132
test-cuda-contract: stand-in
	STAND_IN_MULTIPROCESSORS=$(MULTIPROCESSORS) $(ON_THE_STAND_IN) -m "not inductor" test/contract $(ARGS)

test-cuda-occupancy: env
	$(PYTHON) test/stand_in/occupancy.py

# For a machine with a GPU and no network: these install nothing, and use the packages that GPU_PYTHON has.
GPU_PYTHON ?= python3
GPU_RESULTS ?= out/gpu

test-gpu:
	$(GPU_PYTHON) test/gpu_run check $(GPU_RESULTS) $(ARGS)

gpu-sanitize:
	$(GPU_PYTHON) test/gpu_run sanitize $(GPU_RESULTS) $(ARGS)
