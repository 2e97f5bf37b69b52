PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One thread a test process: torch's threads spin, and crawl when they must share cores.
PYTEST := OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1 $(BIN)/python -m pytest

.PHONY: demo test test-slow lint

demo: $(VENV)/.core
	$(BIN)/synthehr generate --temp 1.0
	$(BIN)/synthehr audit

# Files run in their own order: xdist would leave those with a few long tests until last, on one core.
test: $(VENV)/.dev
	$(PYTEST) -q -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.dev
	$(PYTEST) -q -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.core
