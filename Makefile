PYTHON ?= python3
VENV ?= .venv
JOBS_VENV ?= .venv-jobs
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PRODUCTS := $(BIN)/python -m tests.opinfo --products --checks values,gradients,transposed

.PHONY: demo test smoke lint bench sweep jobs

demo: $(VENV)/.base
	$(BIN)/python examples/train_gpt.py

test: $(VENV)/.test
	$(BIN)/python -c "import torch"
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

smoke: $(VENV)/.test
	$(BIN)/python -m pytest -q -m smoke --numprocesses 2 tests/test_scripts.py tests/cache tests/shapes

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.structure

bench: $(VENV)/.test
	$(BIN)/python -m bench

sweep: $(VENV)/.test
	$(BIN)/python -m pytest -q -m long
	$(BIN)/python -m tests.opinfo
	$(BIN)/python -m tests.opinfo --padded --dtypes float32,bfloat16 --checks values,gradients --samples 3
	$(PRODUCTS) --dtypes float32,bfloat16,float16 --samples 4
	$(PRODUCTS) --dtypes float32,bfloat16,float16 --padded
	$(PRODUCTS) --dtypes float32 --padded --autocast
	$(BIN)/python -m tests.opinfo --block --dtypes float32 --samples 3
	$(BIN)/python -m tests.fuzzing
	$(BIN)/python -m tests.lowerings
	$(BIN)/python -m tests.models.for_targets
	$(BIN)/python -m tests.models
	$(BIN)/python -m tests.models --pretrained

jobs: $(JOBS_VENV)/.jobs
	$(JOBS_VENV)/bin/python -m pytest -q -m long tests/jobs

# torchvision does not load beside the CPU build of torch that `.venv` may have.
$(JOBS_VENV)/.jobs: pyproject.toml tests/jobs/constraints.txt
	$(PYTHON) -m venv $(JOBS_VENV)
	$(JOBS_VENV)/bin/python -m pip install --quiet --constraint tests/jobs/constraints.txt --editable ".[jobs]"
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

# libtpu is built only for Linux on x86-64, and not every package index carries it.
$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable ".[test]"
	$(INSTALL) --no-deps torchrec
	$(INSTALL) libtpu || echo "libtpu cannot be installed, so the TPU compiler's tests will be skipped."
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(INSTALL) --editable ".[lint]"
	touch $@
