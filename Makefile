PYTHON ?= python3
BIN := .venv/bin
# Most of the modules that get installed are never imported, so each is compiled at its first use.
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Development is pinned to one torch release. The package itself is not.
INSTALL := $(PIP) torch==2.13.0 --editable
UV := $(BIN)/uv pip install --quiet --python .venv
OLDEST := wandb==0.27.2

# Keep wandb from reporting errors to its makers, and from asking a cloud's metadata service.
export WANDB_ERROR_REPORTING := false
export WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL := http://127.0.0.1:9

# The tests start hundreds of interpreters, which need those compiled files.
unexport PYTHONDONTWRITEBYTECODE

# Most tests wait more than they work.
PARALLEL := --numprocesses 8 --dist worksteal
PYTEST := $(BIN)/pytest $(PARALLEL)
# On a disk, a third of their time is waiting for it. Without /dev/shm, Python takes /tmp.
UNIT := TMPDIR=/dev/shm $(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit
CORE_TESTS := contract compat scalars log identity sharing traces secrets wandb_settings

.PHONY: install-all demo test test-unit test-integration test-frameworks test-oldest test-newest test-slurm test-ray chaos lint bench

demo: .venv/base.ok
	$(BIN)/python examples/demo.py

test-unit: .venv/dev.ok
	$(UNIT)

test-integration: .venv/dev.ok
	$(PYTEST) $(ARGS)

test: test-unit test-integration

test-frameworks: .venv/dev.ok .venv/frameworks.ok
	$(PYTEST) -m frameworks

test-oldest: .venv/dev.ok .venv/oldest.ok
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest --numprocesses 2 --dist worksteal \
		$(foreach name,$(CORE_TESTS),$(wildcard tests/[!u]*/test_$(name).py))

# Each gets an environment of its own, with whichever torch installs there.
NEWEST ?= python3.12 python3.13
test-newest:
	set -e; for python in $(NEWEST); do \
		venv=.venv/$$($$python -c 'import platform; print(platform.python_version())'); \
		$$python -m venv $$venv; \
		$$venv/bin/python -m pip install --quiet --no-compile --editable '.[dev]'; \
		$$venv/bin/pytest $(PARALLEL) tests/unit; \
		$$venv/bin/pytest $(PARALLEL); \
	done

test-slurm: .venv/dev.ok
	$(BIN)/pytest -m slurm

# Ray probes outside addresses when it starts, so it gets a network with loopback alone.
test-ray: .venv/dev.ok .venv/ray.ok
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -m ray tests/acceptance'

chaos: .venv/dev.ok
	$(UNIT) -m chaos
	$(PYTEST) -m chaos

lint: .venv/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/dev.ok .venv/bench.ok
	$(BIN)/python benchmarks/bench.py $(ARGS)

# What the rules below install one by one, in a quarter of the time, with uv.
install-all: .venv/pyvenv.cfg
	$(PIP) --no-deps uv torch==2.13.0
	$(UV) torch==2.13.0 --editable '.[dev,frameworks]'
	$(UV) --target .venv/oldest $(OLDEST)
	touch .venv/base.ok .venv/dev.ok .venv/frameworks.ok .venv/oldest.ok
	@# Or each of the processes that start together would compile these at once.
	$(BIN)/python -c 'import wandb.apis.public, pytest, matplotlib.figure, onnx' & \
	$(BIN)/python -c 'import torch.utils.tensorboard' && wait

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/base.ok: setup.cfg .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/oldest.ok: .venv/pyvenv.cfg
	$(PIP) --upgrade --target .venv/oldest $(OLDEST)
	touch $@

.venv/dev.ok .venv/bench.ok .venv/frameworks.ok .venv/ray.ok: .venv/%.ok: .venv/base.ok
	$(INSTALL) '.[$*]'
	touch $@
