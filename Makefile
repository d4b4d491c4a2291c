PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test learning lint benchmark

demo: .venv/installed
	$(BIN)/treadle train ppo-cartpole

test: .venv/installed
	$(BIN)/pytest --numprocesses 2

learning: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m learning

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/compare.py

.venv/installed: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@
