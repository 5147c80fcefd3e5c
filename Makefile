PROFILE ?= demo
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: book lab models test lint benchmark gpu lock

book: .venv/.book
	$(BIN)/cfx book --profile "$(PROFILE)" $(if $(DATA),--data "$(DATA)")

lab: .venv/.book
	$(BIN)/cfx lab

models: .venv/.book
	$(BIN)/cfx fetch --profile "$(PROFILE)"

# Two processes get more out of two cores than two threads do.
test: export OMP_NUM_THREADS ?= 1
test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.test
	$(BIN)/python tests/benchmarks/run.py $(if $(DATA),--data "$(DATA)")

gpu: .venv/.test
	$(BIN)/python tests/benchmarks/gpu.py

# Needs uv. It keeps the locked versions that still fit, unless UPGRADE=1.
lock:
	uv pip compile --quiet --universal --python-version 3.11.4 --extra test --no-annotate \
		--custom-compile-command "make lock" $(if $(UPGRADE),--upgrade) \
		--output-file requirements.lock pyproject.toml

# .venv/.book and .venv/.test record that the extra of that name is installed.
.venv/.%: pyproject.toml requirements.lock
	$(if $(wildcard $(BIN)/python*),,$(PYTHON) -m venv .venv)
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable ".[$*]"
	$(BIN)/python -c "open('$@', 'w')"
