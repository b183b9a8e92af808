PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers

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

benchmark: $(PEERS)
	PYTHONPATH=$(PEERS) $(BIN)/python benchmarks/peers.py

# Apart from the rest, as they bring AMD's bindings, which the tests must not find.
$(PEERS): $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --constraint constraints.txt --target $@ codecarbon zeus

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
