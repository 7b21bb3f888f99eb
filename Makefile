PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test

install: .venv/installed

demo: install
	$(BIN)/invoke rollout --board cpu

test: install
	$(BIN)/nox

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
