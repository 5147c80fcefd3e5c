PYTHON ?= python3
PROFILE ?= demo
BIN := .venv/bin

.PHONY: book test lint benchmark gpu

book: .venv/.book
	$(BIN)/cfx book --profile "$(PROFILE)" $(if $(DATA),--data "$(DATA)")

# Two processes get more out of two cores than two threads do.
test: .venv/.test
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.test
	$(BIN)/python tests/benchmarks/run.py $(if $(DATA),--data "$(DATA)")

gpu: .venv/.test
	$(BIN)/python tests/benchmarks/gpu.py

# .venv/.book and .venv/.test record that the extra of that name is installed.
.venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
