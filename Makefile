PYTHON ?= python3
VENV ?= .venv
REPORT ?= gpu-report.txt
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet -c constraints.txt
PYTEST = $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: run quick test test-all sim horovod bytecode lint bench gpu clean

run: $(VENV)/.base  ## Train MNIST with the dashboard
	$(BIN)/python apps/mnist.py -c configs/mnist.ini --dashboard

quick: bytecode  ## Short tests of every package
	$(PYTEST) -n 2 --quick $(ARGS)

test: bytecode horovod  ## All tests but the slow ones
	$(PYTEST) -n 3 -m "not slow" $(ARGS)

test-all: bytecode horovod  ## With the slow ones: test hosts, random kills, three ranks, long examples
	$(PYTEST) -n 3 $(ARGS)

sim: bytecode  ## The manual, the apps and the exactness tests, on the tests' own accelerator
	$(PYTEST) -n 2 --device sim $(or $(ARGS),$$(cat tests/support/second_device/suite.txt))

horovod: $(VENV)/.test  # The first time, this builds it
	$(BIN)/dtrain install-horovod || echo "Horovod could not be installed, so its tests will be skipped."

bytecode: $(VENV)/.test  # With PYTHONDONTWRITEBYTECODE, each program that a test starts would compile anew
	@$(BIN)/python -m compileall -q dtrain tests

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu:  ## The GPU tests and benchmarks, with PYTHON's own packages
	PYTHON=$(PYTHON) REPORT=$(REPORT) bash .ci/gpu $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, torch takes a few minutes."
	$(INSTALL) -e .
	@touch $@

$(VENV)/.%: $(VENV)/.base
	$(INSTALL) -e '.[$*]'
	@touch $@
