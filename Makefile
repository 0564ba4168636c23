# Every target makes the environment and builds what it needs. `make VENV=/some/env ...` uses that environment.
VENV ?= .venv
PYTHON = $(VENV)/bin/python
PIP = $(PYTHON) -m pip --disable-pip-version-check --quiet
NATIVE_SOURCES = $(shell find csrc test examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)

.PHONY: build env bench-env test test-install lint format clean
build: env
	$(PYTHON) -m buildtools

env: $(VENV)/.installed
$(VENV)/.installed: requirements-dev.txt
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PIP) install -r requirements-dev.txt
	$(PIP) install --no-deps facenet-pytorch  # it pins an old torch
	touch $@

bench-env: build $(VENV)/.peers
$(VENV)/.peers: | env
	$(PIP) install openvino numba
	$(PIP) install --no-deps lsnms
	$(PIP) uninstall --yes openvino-telemetry
	touch $@

test: build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-install: env
	$(PYTHON) test/check_install.py $(ARGS)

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
