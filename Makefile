PYTHON ?= python3
PROFILE ?= demo
BIN := .venv/bin

.PHONY: book test lint benchmark

book: .venv/.book
	$(BIN)/cfx book --profile "$(PROFILE)" $(if $(DATA),--data "$(DATA)")

test: .venv/.test
	$(BIN)/pytest

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.test
	$(BIN)/python tests/benchmarks/run.py $(if $(DATA),--data "$(DATA)")

# .venv/.book and .venv/.test record that the extra of that name is installed.
.venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
