# Every target makes the environment and builds what it needs. `make VENV=/some/env ...` uses that environment.
VENV ?= .venv
# The release of torch for a new environment. By default pip chooses the newest.
TORCH_RELEASE ?=
PYTHON = $(VENV)/bin/python
PIP = $(PYTHON) -m pip --disable-pip-version-check --quiet
NATIVE_SOURCES = $(shell find csrc test examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)

# Two pips must not write to one environment at once. The compilers run in parallel all the same.
.NOTPARALLEL:

.PHONY: build env demo-env bench-env test test-quick lint format clean
build: env
	$(PYTHON) -m buildtools

# $(INSTALLED)-x stands for the packages of requirements/x.txt.
INSTALLED = $(VENV)/.installed
$(INSTALLED)-%: requirements/%.txt | $(PYTHON)
	$(PIP) install $(if $(filter %-no-deps,$*),--no-deps) $(TORCH_RELEASE:%=torch==%) -r $<
	touch $@
$(INSTALLED)-dev: requirements/demo.txt

$(PYTHON):
	python3 -m venv $(VENV)

demo-env: $(INSTALLED)-demo
env: $(INSTALLED)-dev $(INSTALLED)-dev-no-deps
bench-env: build $(INSTALLED)-bench $(INSTALLED)-bench-no-deps
	$(PIP) uninstall --quiet --yes openvino-telemetry

test: build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# Each operator's examples and properties, its values against the reference, and what released versions stored.
test-quick: build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 -m "not inductor and not subprocess" -k "not agrees_with_torchvision" \
	  test/ops test/contract/test_values.py test/released $(ARGS)

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: env
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist out mylib/libmylib.* mylib/_build_info.json mylib/_torch_root.txt mylib/include

include $(wildcard make/*.mk)
