PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Without cached bytecode, each of the hundreds of ranks that the tests start would compile NumPy and poprep again.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
WORKERS ?= auto
PYTEST := $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal
TORCH_SAMPLES := tests/test_docs.py::test_the_samples_that_need_pytorch_run_in_order
TORCH_TESTS := $(wildcard tests/models tests/frontends/poptorch) tests/test_docstrings.py $(TORCH_SAMPLES)

.PHONY: demo test test-slow test-quick test-oldest test-newest test-install test-models test-models-quick test-bench bench lint

demo: $(VENV)/.examples
	$(BIN)/mpirun -n 2 $(BIN)/python examples/train_digits.py --replicas 8

test: lint
	$(PYTEST) -m "not mpi and not slow" --deselect $(TORCH_SAMPLES)
	$(BIN)/mpiexec -n 3 $(BIN)/python -m mpi4py -m pytest -qx -p no:cacheprovider --with-mpi -m mpi tests/mpi

test-slow: $(VENV)/.examples $(VENV)/.test
	$(PYTEST) -m slow

test-quick: $(VENV)/.examples $(VENV)/.test
	$(PYTEST) -m "not mpi" --quick

test-oldest: .venv-3.10/minimums.txt
	$(MAKE) test-quick VENV=.venv-3.10 PIP_OPTIONS="--constraint $<"

test-newest: .venv-3.14/bin/python
	$(MAKE) test-quick VENV=.venv-3.14

test-install:
	PYTHON=$(PYTHON) tests/check_install.sh

test-models: $(VENV)/.examples $(VENV)/.test $(VENV)/.models
	OMP_NUM_THREADS=1 $(PYTEST) $(TORCH_TESTS)

test-models-quick: $(VENV)/.examples $(VENV)/.test $(VENV)/.models
	OMP_NUM_THREADS=1 $(PYTEST) $(TORCH_TESTS) -m "not slow"

test-bench: $(VENV)/.test $(VENV)/.bench
	$(PYTEST) tests/benchmarks

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

lint: $(VENV)/.examples $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ifeq ($(filter .venv-3.%,$(VENV)),)
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
endif

# The environment of one Python version, which comes from conda-forge if the machine lacks it.
.PRECIOUS: .venv-%/bin/python
.venv-%/bin/python:
	python$* -m venv .venv-$* 2>/dev/null || micromamba create --quiet --yes --prefix ./.venv-$* -c conda-forge python=$* pip

.venv-3.10/minimums.txt: pyproject.toml | .venv-3.10/bin/python
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9_]*\)>=\([0-9.]*\).*/\1==\2/p' $< > $@

# A stamp per extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(PIP_OPTIONS) --editable ".[$*]"
	@touch $@
