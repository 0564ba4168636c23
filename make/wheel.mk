# docs/install.md describes these targets.
.PHONY: wheel test-install
TORCH ?= 2.13.0 2.14.1

wheel: env $(INSTALLED)-wheel
	$(PYTHON) -m buildtools.wheel $(TORCH)

test-install: wheel
	$(PYTHON) test/building/check_install.py $(ARGS)
