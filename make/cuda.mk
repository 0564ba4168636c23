# docs/cuda.md describes these targets.
.PHONY: test-cuda-host

test-cuda-host: env
	$(PYTHON) test/stand_in/build.py nvcc stand-in
	MYLIB_LIBRARY=build/cuda-host/nvcc/libmylib.so $(PYTHON) -c "import mylib"
	MYLIB_LIBRARY=build/cuda-host/stand-in/libmylib.so $(PYTHON) -m pytest -q -n 2 test/stand_in $(ARGS)
