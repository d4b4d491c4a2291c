PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu learning lint benchmark benchmark-solving benchmark-overheads benchmark-roles results

demo: .venv/installed
	$(BIN)/treadle train ppo-cartpole

test: .venv/installed
	$(BIN)/pytest --numprocesses 2

test-gpu: .venv/installed
	$(BIN)/pytest tests/devices --device auto
	$(BIN)/python benchmarks/gpu.py

learning: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m learning

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed .venv/sbx/installed .venv/rllib/installed .venv/di-engine/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/compare.py --peers .venv --chart docs/images/speed.png

benchmark-solving: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/solving.py

benchmark-overheads: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/auto_mode.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/floor.py

results: .venv/installed
	$(BIN)/python benchmarks/results.py

benchmark-roles: .venv/installed .venv/rllib/installed
	$(BIN)/python benchmarks/scaling.py --rllib .venv/rllib/bin/python
	$(BIN)/python benchmarks/message_costs.py

.venv/sbx/installed: setup.py constraints.txt | .venv/installed
	$(PYTHON) -m venv .venv/sbx
	.venv/sbx/bin/python -m pip install --quiet --constraint constraints.txt torch sbx-rl --editable .
	touch $@

# RLlib pins an older Gymnasium.
.venv/rllib/installed: constraints.txt | .venv/installed
	$(PYTHON) -m venv .venv/rllib
	.venv/rllib/bin/python -m pip install --quiet --constraint constraints.txt torch 'ray[rllib]'
	touch $@

# DI-engine pins a setuptools that is too old for torch, and only uv can override a pin.
.venv/di-engine/installed: constraints.txt | .venv/installed
	$(PYTHON) -m venv .venv/di-engine
	.venv/di-engine/bin/python -m pip install --quiet --constraint constraints.txt torch uv
	.venv/di-engine/bin/uv pip install --quiet --python .venv/di-engine/bin/python --constraint constraints.txt \
		--override benchmarks/di-engine-overrides.txt DI-engine
	touch $@

.venv/installed: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@
