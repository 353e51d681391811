# Each target does its own set-up, in a virtual environment inside the checkout.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
TESTS ?=
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint docs benchmark gpu

demo: $(VENV)/.has-base
	$(BIN)/python -m jaxel

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build --strict

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python -m benchmarks

# The tests run in one process, which leaves the GPU's memory for the processes that they start.
gpu: $(VENV)/.has-test $(VENV)/.has-cuda
	$(BIN)/python -m benchmarks.gpu
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q $(TESTS)

$(VENV)/.has-python: .python-version
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) was not found: run 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)', or pass PYTHON=/path/to/python." >&2; exit 1; }
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

$(VENV)/.has-base: $(VENV)/.has-python pyproject.toml
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
