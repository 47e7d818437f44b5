# `make test` and `make demo` do all their own set-up. PYTHON picks another interpreter.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet
BUILD_INPUTS = pyproject.toml setup.py $(wildcard _ext/*.*)
EXTRAS = onnx,text,llm,vision,score,ray,web,cuda,telemetry

.PHONY: test test-core demo lint

test: $(VENV)/all-installed
	$(BIN)/python -m pytest $(ARGS)

# Needs no extra, so it also runs on a Python that onnxruntime has no build for.
test-core: $(VENV)/core-installed
	$(INSTALL) --group test-core
	$(BIN)/python -m pytest tests/core tests/models $(ARGS)

demo: $(VENV)/text-installed
	$(BIN)/python examples/similar_sentences.py

lint: $(VENV)/all-installed
	$(INSTALL) --group lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy asynctriton
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml asynctriton._native
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/text-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable ".[text]"
	touch $(VENV)/core-installed $@

$(VENV)/all-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable ".[$(EXTRAS)]" --group test
	touch $(VENV)/core-installed $(VENV)/text-installed $@

# With no GPU, the tests run on the fake driver alone, and the rest says why it is skipped.
.PHONY: gpu
gpu: $(VENV)/core-installed
	$(INSTALL) --editable ".[cuda]" --group test-core
	$(BIN)/python -m pytest -rs tests/cuda $(ARGS)
	$(BIN)/python benchmarks/gpu.py
