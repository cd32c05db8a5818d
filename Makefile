PYTHON ?= python3
BIN := .venv/bin
# Development is pinned to one torch release. The package itself is not.
INSTALL := $(BIN)/python -m pip install --quiet torch==2.13.0 --editable

# Keep wandb from reporting errors to its makers, and from asking a cloud's metadata service.
export WANDB_ERROR_REPORTING := false
export WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL := http://127.0.0.1:9

.PHONY: demo test test-frameworks lint bench

demo: .venv/base.ok
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/tiny_gpt.py

test: .venv/dev.ok
	$(BIN)/pytest --numprocesses 2

test-frameworks: .venv/dev.ok .venv/frameworks.ok
	$(BIN)/pytest --numprocesses 2 -m frameworks

lint: .venv/dev.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/dev.ok
	$(BIN)/python benchmarks/bench.py $(ARGS)

.venv/base.ok: setup.cfg
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/dev.ok .venv/frameworks.ok: .venv/%.ok: .venv/base.ok
	$(INSTALL) '.[$*]'
	touch $@
