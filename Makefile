PYTHON ?= python3
WORKLOAD ?= mini
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: quickstart setup test test-slow lint docs bench gpu

quickstart: .venv/.base  ## Train a small model on text that every machine has
	$(BIN)/ostro train quickstart
	@echo "First put ostro on your path: source .venv/bin/activate"

setup: .venv/.dev  ## Install Ostro, its extras and its development tools into .venv

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: .venv/.dev  ## Compilation, released weights, two hosts, the tutorial, and 6 GB of Gemma
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base  ## Regenerate the recipe reference and the JSON schema
	$(BIN)/python -m ostro.config.reference

bench: .venv/.base .venv-peers/.done  ## Ostro against its peers, on WORKLOAD: mini, gpt2-small or smollm2
	$(BIN)/python -m benchmarks.training $(WORKLOAD)

gpu: .venv/.dev  ## The tests that need a GPU, and its benchmark
	PATH=$(BIN):$$PATH benchmarks/gpu.sh

.venv-peers/.done: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing torch and the rest into .venv, which takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch .venv/.base $@
