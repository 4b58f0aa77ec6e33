# Every target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
# NVIDIA's packages: cu12 for a driver that stops at CUDA 12. They do not exist for macOS.
ifneq ($(shell uname),Darwin)
CUDA ?= $(shell nvidia-smi 2>/dev/null | grep -q "CUDA Version: 12" && echo cu12 || echo cu13)
endif

.PHONY: demo test test-all pytest test-windows test-arm test-pythons lint dist clean

demo: .venv/.run
	$(BIN)/tilewright demo

test: .venv/.dev
	$(MAKE) -j2 lint pytest

# Every case, where `test` takes a sample.
test-all:
	CONFORMANCE=all $(MAKE) test

pytest: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --timeout 600

# Under Wine and QEMU. docs/platforms.md says what they need.
test-windows test-arm: | $(BIN)/pip
	$(BIN)/python tests/platforms/emulate.py $(@:test-%=%)

test-pythons: | $(BIN)/pip
	for place in oldest 3.12 3.13 3.14; do $(BIN)/python tests/platforms/emulate.py $$place || exit 1; done

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: .venv/.run
	$(BIN)/pip install -q build
	$(BIN)/python -m build
	TILEWRIGHT_PURE=1 $(BIN)/python -m build --wheel

clean:
	rm -rf .venv build dist src/*.egg-info .*_cache .hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(CUDA:%=[%])'
	$(BIN)/python -m compileall -q src
	@touch $@

.venv/.dev: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[$(CUDA:%=%,)dev]'
	$(BIN)/python -m compileall -q src
	@touch $@ .venv/.run
