PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark
install: .venv/.installed
	@sh scripts/fetch_resources.sh $(BIN)/python

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tune run negaposi_recipe --config demo_ours
	$(BIN)/tune run negaposi_recipe --config demo_suppress
	@rm -f runs/demo.html
	$(BIN)/negaposi compare runs/demo_suppress/base runs/demo_ours runs/demo_suppress --output runs/demo.html

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)
