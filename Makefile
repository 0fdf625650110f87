PYTHON ?= python3
# The PyTorch release that the project is tested with.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: quickstart test lint

quickstart: .venv/installed
	$(BIN)/hf-mhc train recipes/smollm2-135m/connections.yaml training.output_dir=out/quickstart --overwrite
	$(BIN)/hf-mhc evaluate out/quickstart --data recipes/data/harbour-log-test.txt
	$(BIN)/hf-mhc generate out/quickstart "Harbour log. Wind from the north,"

test: .venv/installed-dev
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[dev]"
	touch $@ .venv/installed
