.PHONY: test-mmrotate test-onedl
MM_PYTEST = $(PYTHON) -m pytest -q test/compat/test_mmrotate.py

# Each set has a folder of its own, and hides the mmdet in the environment.
build/mmrotate build/onedl: build/%: requirements/%.txt | $(PYTHON)
	rm -rf $@
	$(PIP) install --no-deps --target $@ -r $<

test-mmrotate: build build/mmrotate
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/mmrotate $(MM_PYTEST) $(ARGS)

test-onedl: build build/onedl
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/onedl $(MM_PYTEST) test/compat/test_mmdet.py $(ARGS)
