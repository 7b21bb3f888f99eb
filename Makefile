PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo check test

install: .venv/installed

demo: .venv/installed-base
	$(BIN)/invoke rollout --board cpu

check: install
	$(BIN)/nox --session check

test: install
	$(BIN)/nox

.venv/installed-base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch .venv/installed-base $@
