PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PARALLEL_PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PYTEST := $(BIN)/python $(PARALLEL_PYTEST)

LOWEST_VENV ?= .venv-lowest
# pyproject.toml's lower bounds for these libraries, as exact versions.
LOWEST := $(shell sed -nE 's/.*"(torch|transformers|peft|bitsandbytes)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
CORE_TESTS := $(addprefix tests/,model forward training adapters parallel runs memory commands export)
CORE_TESTS += tests/config/test_load.py tests/test_private_apis.py tests/releases tests/test_recipes.py

.PHONY: install demo test test-long test-exhaustive test-lowest lint faults benchmark

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m finetune

test: $(READY)
	$(PYTEST) -m 'not long' $(ARGS)

test-long: $(READY)
	$(PYTEST) -m 'long and not exhaustive' $(ARGS)

test-exhaustive: $(READY)
	$(PYTEST) -m exhaustive $(ARGS)

$(LOWEST_VENV)/.installed: pyproject.toml
	test -x $(LOWEST_VENV)/bin/python || $(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python -m pip install --quiet $(LOWEST) --editable '.[dev]'
	touch $@

test-lowest: $(LOWEST_VENV)/.installed
	$(LOWEST_VENV)/bin/python $(PARALLEL_PYTEST) -m 'not long' $(CORE_TESTS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

faults: $(READY)
	$(BIN)/python -m tests.runs.faults --rounds 50 $(ARGS)

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)
