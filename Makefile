PYTHON ?= python3
# The PyTorch release that the project is tested with.
TORCH ?= torch==2.13.0
# On Linux, this PyTorch brings Triton 3.6, whose interpreter fails with NumPy 2.4.
# This Transformers needs torchvision for the image processor of the tests, and so does timm.
OLDEST := torch==2.11.0 torchvision==0.26.0 timm transformers==5.17.0 peft==0.22.0 accelerate==1.15.0 numba==0.65.0 "numpy<2.4"
VLLM ?= vllm==0.36.0
QUICK := tests/manifolds tests/stored tests/diagnostics tests/test_config.py tests/test_upstream.py tests/test_cli.py \
	tests/kernels/test_reference.py tests/kernels/test_recompute.py tests/kernels/test_cpu.py::TestKernels \
	tests/connections/test_history.py tests/models/test_modeling.py tests/models/test_loading.py \
	tests/models/test_heads.py tests/training/test_data.py tests/training/test_recipe.py
BIN := .venv/bin

.PHONY: quickstart test-quick test test-slow test-oldest test-vllm test-installs lint docs figures gpu-check

quickstart: .venv/installed
	$(BIN)/hf-mhc train recipes/smollm2-135m/connections.yaml training.output_dir=out/quickstart --overwrite
	$(BIN)/hf-mhc evaluate out/quickstart --data recipes/data/harbour-log-test.txt
	$(BIN)/hf-mhc generate out/quickstart "Harbour log. Wind from the north,"

test-quick: .venv/installed-dev
	$(BIN)/pytest -n 2 $(QUICK)

test: .venv/installed-dev
	$(BIN)/pytest -n 2

# Launched training, compiled generation, every Triton target, and the report in a browser.
# Needs g++, chromium and chromedriver.
test-slow: .venv/installed-dev
	$(BIN)/pip install -e ".[deepspeed]" torchao
	PATH="$(CURDIR)/$(BIN):$$PATH" pytest -m slow

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install $(OLDEST) -e ".[dev]"
	.venv-oldest/bin/pytest -n 2

# On a GPU if there is one. Otherwise vLLM runs on the CPU, with stand-ins for its compiled operations.
test-vllm:
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python tests/served/install.py "$(VLLM)" "$(TORCH)"
	.venv-vllm/bin/pytest tests/served/test_vllm.py tests/kernels/test_cpu.py

test-installs:
	TORCH="$(TORCH)" .ci/installs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build

# This measures every published time and memory figure, and writes the tables. It needs an idle machine, g++ and gcc.
figures: .venv/installed-dev
	$(BIN)/python -m benchmarks.cost docs/figures/cost.csv
	$(BIN)/python -m benchmarks.interfaces docs/figures/interfaces.csv
	$(BIN)/python -m benchmarks.other_models docs/figures/other-models.csv --modes eager
	$(BIN)/python -m benchmarks.native docs/figures/native.csv
	$(BIN)/python -m benchmarks.host_time docs/figures/host-time.csv --only stub
	$(BIN)/python docs/generate.py

# Offline, in the active environment, which needs a CUDA build of PyTorch and the extras dev and bench.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check out/gpu-check.csv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[dev]"
	touch $@ .venv/installed
