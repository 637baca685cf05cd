# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint bench

demo: $(VENV)/has-demo
	$(BIN)/python -m anyorder.demo $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(VENV)/has-bench
	$(BIN)/python -m anyorder.bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -r constraints.txt
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
