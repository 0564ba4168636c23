# docs/cuda.md describes these targets.
.PHONY: emulator test-cuda-host test-cuda-contract test-cuda-occupancy test-gpu gpu-sanitize
ON_THE_EMULATOR = MYLIB_LIBRARY=build/cuda-host/emulator/libmylib.so $(PYTHON) -m pytest -q -n 2 -p emulator.plugin

emulator: env
	$(PYTHON) test/emulator/build.py emulator

test-cuda-host: env
	$(PYTHON) test/emulator/build.py nvcc emulator
	MYLIB_LIBRARY=build/cuda-host/nvcc/libmylib.so $(PYTHON) -c "import mylib"
	$(ON_THE_EMULATOR) test/emulator test/ops --ignore test/ops/nms/test_nms_scale.py $(ARGS)

MULTIPROCESSORS ?= 132
test-cuda-contract: emulator
	EMULATOR_MULTIPROCESSORS=$(MULTIPROCESSORS) $(ON_THE_EMULATOR) -m "not inductor" test/contract $(ARGS)

test-cuda-occupancy: env
	$(PYTHON) test/emulator/occupancy.py

# For a machine with a GPU and no network: these install nothing, and use the packages that GPU_PYTHON has.
GPU_PYTHON ?= python3
GPU_RESULTS ?= out/gpu

test-gpu:
	$(GPU_PYTHON) test/gpu_run check $(GPU_RESULTS) $(ARGS)

gpu-sanitize:
	$(GPU_PYTHON) test/gpu_run sanitize $(GPU_RESULTS) $(ARGS)
