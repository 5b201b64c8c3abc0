PYTHON ?= python3
BIN := .venv/bin
# The test directories that need no Trainer.
FAST_TESTS := $(addprefix tests/,scores sampling syllabus checkpoint models)

.PHONY: demo docs test test-fast test-gpu test-install lint check-python

demo: .venv/installed
	$(BIN)/python examples/demo.py

docs: .venv/installed
	$(BIN)/zensical build --strict --clean

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

test-fast: .venv/installed
	$(BIN)/pytest $(FAST_TESTS)

test-gpu: .venv/installed
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device.")'
	$(BIN)/pytest tests/trainers/test_cuda.py
	cd examples && $(CURDIR)/$(BIN)/python -m benchmarks.overhead --parts perceptron

test-install: .venv/installed
	tests/install.sh

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Checks the interpreter of an existing environment, or else the one that will create it.
check-python:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -c 'import sys; sys.version_info >= (3, 15) or sys.exit( \
		"hf-dihcl requires Python 3.15 or later, but %s is %s. Delete .venv if it exists, then run: make PYTHON=python3.15" \
		% (sys.executable, sys.version.split()[0]))'

.venv/installed: setup.cfg pyproject.toml | check-python
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
