PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
UV := $(BIN)/uv
UV_PIP := $(UV) pip install --quiet --compile-bytecode
COMPILER_TESTS := tests/engine/compiler/test_native.py tests/policies/execution/test_tuned_path.py
RAY_TESTS := tests/roles/test_ray.py tests/roles/test_gpus.py tests/treadle/experiments/test_on_ray.py
NEWEST_TORCH := 2.16.0
PYTHONS := 3.12 3.13 3.14
PEERS := sbx rllib di-engine rltools rejax

.PHONY: demo test test-devices test-gpu learning lint benchmark benchmark-solving benchmark-overheads benchmark-roles results
.PHONY: $(PYTHONS:%=test-python-%) test-lowest test-clang test-aarch64 test-distributions lint-workflows
.PHONY: benchmark-choices benchmark-inductor test-ray test-browser test-against-sb3 test-against-rliable test-tutorial docs

demo: .venv/installed
	$(BIN)/treadle train ppo-cartpole

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --ignore tests/devices $(RAY_TESTS:%=--ignore %)

test-ray: .venv/installed
	$(BIN)/pytest --numprocesses 2 $(RAY_TESTS)

test-browser: .venv/installed
	$(BIN)/pytest -m browser tests/preferences

test-devices: .venv/installed
	$(BIN)/pytest --numprocesses 2 tests/devices

test-gpu: .venv/installed
	$(BIN)/pytest tests/devices --device auto
	$(BIN)/python benchmarks/gpu.py

$(PYTHONS:%=test-python-%): test-python-%: .venv/python-%/installed
	.venv/python-$*/bin/pytest --numprocesses 2 $(TESTS)

test-lowest: .venv/lowest/installed
	.venv/lowest/bin/pytest --numprocesses 2 $(TESTS)

test-clang: .venv/installed
	CXX=clang++ $(BIN)/pytest --numprocesses 2 $(COMPILER_TESTS)

test-aarch64: .venv/installed
	for compiler in gcc clang; do \
		$(BIN)/python -m pytest --numprocesses 2 -p tests.platforms.aarch64 --cross-compiler=$$compiler \
			tests/platforms/aarch64.py $(COMPILER_TESTS) || exit; \
	done

test-distributions: .venv/installed
	$(BIN)/pytest -m distributions tests/platforms

# The extra also brings ALE, for the tests of Atari's evaluation.
test-against-sb3: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/pytest --numprocesses 2 tests/policies/test_against_sb3.py tests/engine/envs/test_evaluation.py \
		tests/treadle/importing

test-against-rliable: .venv/installed .venv/rliable/installed
	RLIABLE_PYTHON=$(CURDIR)/.venv/rliable/bin/python $(BIN)/pytest tests/treadle/experiments/test_estimates.py

test-tutorial: .venv/installed
	$(BIN)/pytest -m learning tests/test_docs.py tests/treadle/experiments/test_compare.py

learning: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m learning

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet -m learning tests/policies/test_building_blocks.py

# Every warning is an error, and a link to no page, heading or file is a warning.
docs: .venv/installed
	$(PIP) --editable '.[docs]'
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/docs/.doctrees docs build/docs

lint-workflows:
	actionlint .github/workflows/*.yml

benchmark: .venv/installed $(PEERS:%=.venv/%/installed)
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/compare.py --peers .venv --chart docs/images/speed.png

benchmark-choices: .venv/installed
	$(BIN)/python benchmarks/choices.py

benchmark-inductor: .venv/installed
	$(BIN)/python benchmarks/inductor.py

benchmark-solving: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/solving.py

benchmark-overheads: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/auto_mode.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/floor.py

results: .venv/installed
	$(BIN)/python benchmarks/results.py
	$(BIN)/python benchmarks/results_page.py

benchmark-roles: .venv/installed .venv/rllib/installed
	$(BIN)/python benchmarks/scaling.py --rllib .venv/rllib/bin/python
	$(BIN)/python benchmarks/message_costs.py

$(PYTHONS:%=.venv/python-%/installed): .venv/python-%/installed: setup.py engine/extras.toml Makefile | $(UV)
	$(UV) venv --quiet --clear --python $* $(@D)
	$(UV_PIP) --python $(@D)/bin/python pip torch==$(NEWEST_TORCH) --editable '.[dev]'
	touch $@

# pip installs torch, as it does for .venv, since it may be set up to find a smaller build than uv would.
.venv/lowest/installed: setup.py engine/extras.toml constraints.txt | $(UV)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps torch
	$(UV_PIP) --python $(@D)/bin/python --resolution lowest-direct --editable '.[dev]'
	touch $@

$(UV): | .venv/installed
	$(PIP) uv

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

# RLtools compiles against a BLAS, such as Debian's libopenblas-dev, and must not share a process with torch.
.venv/rltools/installed: | .venv/installed
	$(PYTHON) -m venv .venv/rltools
	.venv/rltools/bin/python -m pip install --quiet rltools gymnasium
	touch $@

# Rejax does not work with a newer Gymnax.
.venv/rejax/installed: | .venv/installed
	$(PYTHON) -m venv .venv/rejax
	.venv/rejax/bin/python -m pip install --quiet rejax gymnax==0.0.9
	touch $@

# rliable pins a version of arch that does not work with a newer pandas.
.venv/rliable/installed: | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python rliable 'pandas<3'
	touch $@

.venv/installed: setup.py engine/extras.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@
