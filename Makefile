PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo test test-install test-models bench lint

demo: $(VENV)/.examples
	$(BIN)/mpirun -n 2 $(BIN)/python examples/train_digits.py --replicas 8

test: lint
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not mpi"
	$(BIN)/mpiexec -n 3 $(BIN)/python -m mpi4py -m pytest -qx -p no:cacheprovider --with-mpi -m mpi tests/mpi

test-install:
	PYTHON=$(PYTHON) tests/check_install.sh

test-models: $(VENV)/.examples $(VENV)/.models
	$(BIN)/python -m pytest -q tests/models

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

lint: $(VENV)/.examples $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp per extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
