PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: quickstart setup test test-slow lint docs bench

quickstart: .venv/.base  ## Train a small model on text that every machine has
	$(BIN)/ostro train quickstart
	@echo "First put ostro on your path: source .venv/bin/activate"

setup: .venv/.dev  ## Install Ostro, its extras and its development tools into .venv

test: .venv/.dev
	$(BIN)/pytest -n 2

test-slow: .venv/.dev  ## Compilation, released weights, two hosts, and 6 GB of Gemma
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base  ## Regenerate the recipe reference
	$(BIN)/python -m ostro.config.reference > docs/recipe-reference.md

bench: .venv/.dev  ## Ostro against a transformers loop
	$(BIN)/python -m benchmarks.training

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch .venv/.base $@
