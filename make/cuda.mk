# docs/cuda.md describes these targets.
.PHONY: test-cuda-host

test-cuda-host: env
	$(PYTHON) test/stand_in/build.py nvcc stand-in
	MYLIB_LIBRARY=build/cuda-host/nvcc/libmylib.so $(PYTHON) -c "import mylib"
	MYLIB_LIBRARY=build/cuda-host/stand-in/libmylib.so $(PYTHON) -m pytest -q -n 2 -p stand_in.plugin \
	  test/stand_in test/ops --ignore test/ops/nms/test_nms_scale.py $(ARGS)

# For a machine with a GPU and no network: these install nothing, and use the packages that GPU_PYTHON has.
GPU_PYTHON ?= python3
SANITIZER_TOOLS ?= memcheck racecheck synccheck
.PHONY: test-gpu gpu-ready gpu-build gpu-test gpu-sanitize gpu-bench

test-gpu:
	$(MAKE) -j1 gpu-build gpu-test gpu-sanitize gpu-bench

gpu-ready:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('this torch sees no GPU')"

gpu-build: gpu-ready
	FORCE_CUDA=1 $(GPU_PYTHON) -m buildtools

gpu-test: gpu-build
	$(GPU_PYTHON) -m pytest -q -m cuda test/contract test/ops test/test_cuda_device.py $(ARGS)

# Without torch's caching allocator, so that memcheck knows where each tensor ends.
gpu-sanitize: gpu-build
	for tool in $(SANITIZER_TOOLS); do \
	  PYTHONPATH=$(CURDIR):$(CURDIR)/test PYTORCH_NO_CUDA_MEMORY_CACHING=1 CUBLAS_WORKSPACE_CONFIG=:4096:8 \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --kernel-name kns=mylib \
	    $(GPU_PYTHON) test/portability/smoke.py --device cuda || exit; \
	done

gpu-bench: gpu-build
	$(GPU_PYTHON) -m benchmarks --device cuda
