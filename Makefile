PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers
OLDEST := .venv/oldest
END_TO_END := tests/export tests/integrations/test_callback.py tests/devices/test_nvml.py tests/test_resume.py \
	tests/test_examples.py

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-pretrained test-oldest test-install lint docs benchmark hardware

demo: $(INSTALLED)
	$(BIN)/energy-tracking demo

# Some tests wait on other processes, so more workers than cores pays.
test: $(INSTALLED)
	$(BIN)/pytest -n 3 --dist loadgroup -m "not pretrained"

# These download about 1 GB of models from Hugging Face, and skip where they cannot.
test-pretrained: $(INSTALLED)
	$(BIN)/pytest -m pretrained tests/test_examples.py tests/integrations/test_generate.py

test-oldest: $(OLDEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest -n 3 --dist loadgroup $(END_TO_END)

# Each installs the last commit into an environment of its own. The full one takes minutes.
test-install:
	PYTHON=$(PYTHON) .ci/check-install skinny wheel
	PYTHON=$(PYTHON) .ci/check-install skinny git
	PYTHON=$(PYTHON) .ci/check-install full wheel

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

benchmark: $(PEERS)
	PYTHONPATH=$(PEERS) $(BIN)/python benchmarks/peers.py

# It installs nothing: a borrowed GPU comes with its own torch, and may have no network.
hardware:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m hardware $(if $(OUT),--out "$(OUT)") $(if $(BOARD),--simulated $(BOARD))

# Apart from the rest, as they bring AMD's bindings, which the tests must not find.
$(PEERS): $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --constraint constraints.txt --target $@ codecarbon zeus

$(OLDEST): $(INSTALLED) constraints-oldest.txt
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement constraints-oldest.txt

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
