PYTHON ?= python3
FIELD_VENV ?= .venv-field
BIN := .venv/bin

.PHONY: setup demo test test-field test-gpu lint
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
	cp tests/fewer_collections.pth "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# The field tests' programs run in an environment of their own, which does not have the farm.
$(FIELD_VENV)/installed: tests/field/requirements.txt
	test -x $(FIELD_VENV)/bin/python || $(PYTHON) -m venv $(FIELD_VENV)
	$(FIELD_VENV)/bin/python -m pip install --quiet --compile --requirement $<
	touch $@

test-field: setup $(FIELD_VENV)/installed
	FIELD_VENV=$(FIELD_VENV) $(BIN)/python -m pytest tests/field $(ARGS)

test-gpu: setup
	$(BIN)/python -m pytest tests/gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy farm
	$(BIN)/lint-imports --no-cache
