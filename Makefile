PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-long lint faults benchmark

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
	$(PYTEST) -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

faults: $(READY)
	$(BIN)/python -m tests.checkpoints.faults --rounds 50 $(ARGS)

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)
