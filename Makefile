PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test lint benchmark

demo: $(INSTALLED)
	$(BIN)/energy-tracking demo

# The tests mostly wait on sensors, so more workers than cores pays.
test: $(INSTALLED)
	$(BIN)/pytest -n 3

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt codecarbon zeus
	$(BIN)/python benchmarks/peers.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
