# The demo and the tests on another release of torch. Each runs in a clone of the last commit, with its own environment.
.PHONY: test-newest-torch test-oldest-torch

test-newest-torch: TORCH_RELEASE =
test-oldest-torch: TORCH_RELEASE = 2.9.0
test-newest-torch test-oldest-torch:
	test -d build/$@ || git clone --quiet . build/$@
	git -C build/$@ fetch --quiet $(CURDIR) HEAD
	git -C build/$@ checkout --quiet --detach FETCH_HEAD
	$(MAKE) -C build/$@ VENV=.venv TORCH_RELEASE=$(TORCH_RELEASE) ARGS= demo
	$(MAKE) -C build/$@ VENV=.venv TORCH_RELEASE=$(TORCH_RELEASE) test
