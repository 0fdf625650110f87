PYTHON ?= python3
# The PyTorch release that the project is tested with.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: quickstart test test-slow test-oldest test-installs lint figures gpu-check

quickstart: .venv/installed
	$(BIN)/hf-mhc train recipes/smollm2-135m/connections.yaml training.output_dir=out/quickstart --overwrite
	$(BIN)/hf-mhc evaluate out/quickstart --data recipes/data/harbour-log-test.txt
	$(BIN)/hf-mhc generate out/quickstart "Harbour log. Wind from the north,"

test: .venv/installed-dev
	$(BIN)/pytest -n 2

# Two-process training, compiled generation, and the report in a browser. Needs g++, chromium and chromedriver.
test-slow: .venv/installed-dev
	$(BIN)/pip install -e ".[deepspeed]"
	PATH="$(CURDIR)/$(BIN):$$PATH" pytest -m slow

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install "$(TORCH)" transformers==5.17.0 peft==0.22.0 -e ".[dev]"
	.venv-oldest/bin/pytest -n 2

test-installs:
	TORCH="$(TORCH)" .ci/installs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: .venv/installed-bench
	$(BIN)/python -m benchmarks.cpu_figures docs/figures
	$(BIN)/python -m benchmarks.variants time docs/figures/variants-time.csv

# Offline, in the active environment, which needs a CUDA build of PyTorch and the extras dev and bench.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU, and PyTorch finds none.')"
	$(PYTHON) -m pytest -n 8 tests/gpu
	$(PYTHON) -m benchmarks.gpu_figures out/gpu-check.csv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[dev]"
	touch $@ .venv/installed

.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[bench]"
	touch $@ .venv/installed
