# docs/install.md describes these targets.
.PHONY: wheel test-install

# TORCH adds releases to these.
wheel: env $(INSTALLED)-wheel
	$(PYTHON) -m buildtools.wheel newest 2.14.1 2.13.0 $(TORCH)

test-install: wheel
	$(PYTHON) test/building/check_install.py $(ARGS)
