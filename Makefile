PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find src -name "*.[ch]")
OLDEST := torch==2.9.1 torchvision==0.24.1 transformers==4.57.6 accelerate bitsandbytes datasets

.PHONY: setup demo test test-slow compat lock lint benchmark accuracy outside sanitize dist install-test

setup: .venv/.installed

.venv/.installed: pyproject.toml requirements-dev.lock setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.lock --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

# The example is meant to run out of memory, which is exit status 1.
demo: setup
	$(BIN)/oomless check --gpu t4 examples/evaluation_runs_out.py; test $$? -eq 1

test: setup
	$(BIN)/pytest -q -n 2

test-slow: setup
	$(BIN)/pytest -q -n 2 -m "slow and not compat"

compat: setup
	$(BIN)/python -m pip install --quiet --editable '.[dev,compat]'
	$(BIN)/pytest -q -n 2 -m compat
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST)
	OOMLESS_TEST_PYTHON=$(CURDIR)/.venv-oldest/bin/python $(BIN)/pytest -q -n 2 -m "not compat" \
		tests/libraries tests/check/test_trainer.py tests/check/test_patches.py

# Pins what a fresh resolution of the `dev` extra gives.
lock:
	rm -rf .venv-lock && $(PYTHON) -m venv .venv-lock
	.venv-lock/bin/python -m pip install --quiet '.[dev]'
	.venv-lock/bin/python -m pip freeze --exclude oomless > requirements-dev.lock
	rm -rf .venv-lock

sanitize: setup
	$(BIN)/pytest -q -m sanitize tests/native

dist: setup
	$(BIN)/python -m pip install --quiet --editable '.[dev,dist]'
	scripts/dist.sh $(BIN)/python

install-test: dist
	$(BIN)/pytest -q -m install tests/install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

accuracy: setup
	$(BIN)/python -m pip install --quiet scipy timm
	$(BIN)/python benchmarks/time/run.py
	$(BIN)/python benchmarks/accuracy/run.py

# CHECKOUTS is a folder with clones of the projects that benchmarks/outside_scripts lists.
outside: setup
	$(BIN)/python benchmarks/outside_scripts/run.py $(CHECKOUTS)

benchmark: setup
	$(BIN)/python benchmarks/founding_failures.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/fast_forward.py
	$(BIN)/python benchmarks/fit_speed.py
	$(BIN)/python benchmarks/explain_speed.py
	$(BIN)/python benchmarks/doctor_speed.py
	$(BIN)/python benchmarks/many_ranks.py
	$(BIN)/python benchmarks/lean_longformer.py
	$(BIN)/python benchmarks/guard_overhead.py
	$(BIN)/python benchmarks/pictures.py
