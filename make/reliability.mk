.PHONY: sanitized-build sanitize fuzz scale
SANITIZED = PYTHONPATH=$(CURDIR):$(CURDIR)/test $(PYTHON) -m support.sanitized

sanitized-build: env
	$(PYTHON) -m buildtools --sanitize

# --capture=sys lets a sanitizer's report through when it ends the process. Tracing and exporting run no more of the
# kernels than the other tests do, and are very slow under ASan.
sanitize: sanitized-build
	$(SANITIZED) -m pytest -q --capture=sys -m "not inductor and not subprocess" \
	  --ignore test/contract/test_tracing.py --ignore test/contract/test_onnx.py test/contract test/ops $(ARGS)

# On each instruction set. `make test` runs a short slice without the sanitizers.
FUZZ_CALLS ?= $(if $(filter x86_64,$(shell uname -m)),50000,100000)
fuzz: sanitized-build
	$(SANITIZED) -m fuzz --calls $(FUZZ_CALLS) $(ARGS)

scale: bench-env
	$(PYTHON) -m benchmarks.scale $(ARGS)
