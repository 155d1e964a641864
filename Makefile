PYTHON ?= python3
VENV ?= .venv
REPORT ?= gpu-report.txt
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet -c constraints.txt

.PHONY: run test lint bench gpu clean

run: $(VENV)/.base  ## Train MNIST with the dashboard
	$(BIN)/python apps/mnist.py -c configs/mnist.ini --dashboard

test: $(VENV)/.test  ## The first time, this also builds Horovod
	$(BIN)/dtrain install-horovod || echo "Horovod could not be installed, so its tests will be skipped."
	@$(BIN)/python -m compileall -q dtrain tests  # or with PYTHONDONTWRITEBYTECODE each started program would
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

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
