PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint
# An editable install has no bytecode, and where Python may write none, every actor would compile the farm again.
setup: .venv/installed farm/checks farm/jobs
	$(BIN)/python -m compileall -q farm checks jobs

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# mypy and editors do not follow pyproject.toml's package-dir mapping.
farm/checks farm/jobs:
	ln -s ../$(@F) $@

demo: setup
	$(BIN)/farm demo

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy farm
	$(BIN)/lint-imports --no-cache
