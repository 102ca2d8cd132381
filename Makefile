PYTHON ?= python3
WORKLOAD ?= mini
TEXT ?= builtin:python-stdlib
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: quickstart setup test test-slow lint docs bench gpu gpu-packages

quickstart: .venv/.base  ## Train a small model on text that every machine has
	$(BIN)/ostro train quickstart
	@echo "First put ostro on your path: source .venv/bin/activate"

setup: .venv/.dev  ## Install Ostro, its extras and its development tools into .venv

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/.dev .triton/.done  ## Compilation, the pretend GPU, released weights, two hosts, Slurm, S3, the tutorial, and 6 GB of Gemma
	$(BIN)/pytest -m slow -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base  ## Regenerate the recipe reference and the JSON schema
	$(BIN)/python -m ostro.config.schema

bench: .venv/.base .venv-peers/.done  ## Ostro against its peers, on WORKLOAD: mini, gpt2-small, smollm2 or mixture
	$(BIN)/python -m benchmarks.speed $(WORKLOAD) --peers .venv-peers/bin/python

gpu: .venv/.dev  ## The tests that need a GPU, and its benchmark on TEXT; PRETEND=1 needs no GPU
	PATH=$(BIN):$$PATH benchmarks/gpu.sh --text "$(TEXT)" $(if $(PRETEND),--pretend)

gpu-packages: | $(BIN)/python  ## What a PyTorch image with no network usually lacks, for benchmarks/gpu.sh
	$(BIN)/pip install --quiet --constraint constraints.txt --upgrade --target .gpu-packages \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
		--only-binary :all: pydantic ruamel.yaml platformdirs ijson backports.zstd

# The release that goes with the torch in constraints.txt. Only Linux has one; elsewhere its tests are skipped.
.triton/.done: constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --upgrade --target .triton 'triton==3.7.1; sys_platform == "linux"'
	mkdir -p .triton && touch $@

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
