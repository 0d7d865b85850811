PYTHON ?= python3
VENV ?= .venv
JOBS_VENV ?= .venv-jobs
NEWEST_PYTHON ?= python3.12
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ON_ONE_GPU := tests/test_training.py tests/compat tests/record tests/runtime tests/tpu tests/block tests/compile \
	tests/ops tests/shapes $(addprefix tests/kernels/test_,jax_op.py flash_attention.py gpu_kernels.py cudnn_attention.py) \
	$(addprefix tests/serving/test_,steps.py sampling.py paged_attention.py quantized.py)
CORE := $(ON_ONE_GPU) tests/distributed/test_collectives.py
PRODUCTS := $(BIN)/python -m tests.opinfo --products --checks values,gradients,transposed
INTERPRETED := $(BIN)/python -m tests.opinfo --samples 8 --interpreted

.PHONY: demo test test-gpu smoke lint bench sweep jobs versions titan ray vllm sglang bench-serving
.PHONY: venv-titan venv-ray venv-vllm venv-sglang

demo: $(VENV)/.base
	$(BIN)/python examples/train_gpt.py

test: $(VENV)/.test
	$(BIN)/python -c "import torch"
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

test-gpu: export DEFERFUSE_PLATFORM = cuda
test-gpu: $(VENV)/.test
	$(INSTALL) --editable ".[cuda]"
	$(BIN)/python -c "import torch"
	$(BIN)/python -m pytest -q -m "not long" --numprocesses auto --dist loadfile $(ON_ONE_GPU)
	$(BIN)/python -m tests.opinfo --dtypes float32,bfloat16 --checks values --samples 3 --jobs $$(nproc)

smoke: $(VENV)/.test .venv-vllm/.ready
	.venv-vllm/bin/python -m pytest -q -m smoke --numprocesses 2 tests/serving
	$(BIN)/python -m pytest -q -m "smoke and not long" --numprocesses 2 --ignore tests/serving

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
	$(BIN)/python -m pytest -q --rehearse --numprocesses auto --dist loadfile
	$(BIN)/python -m pytest -q -m "not long" --as-gpu --numprocesses auto --dist loadfile $(ON_ONE_GPU)
	$(BIN)/python -m tests.opinfo --timeout 6000
	$(BIN)/python -m tests.opinfo --padded --dtypes float32,bfloat16 --checks values,gradients --samples 3
	$(PRODUCTS) --dtypes float32,bfloat16,float16 --samples 4
	$(PRODUCTS) --dtypes float32,bfloat16,float16 --padded
	$(PRODUCTS) --dtypes float32 --padded --autocast
	$(BIN)/python -m tests.opinfo --block --dtypes float32 --samples 3
	$(INTERPRETED) all --checks values,gradients --dtypes float32,bfloat16,int64,bool,complex64
	$(INTERPRETED) forward --checks gradients --dtypes float32
	$(INTERPRETED) backward --checks gradients --dtypes float32
	$(BIN)/python -m tests.opinfo.replays
	$(BIN)/python -m tests.fuzzing
	$(BIN)/python -m tests.fuzzing --kinds training --ranks 2 --minutes 15
	$(BIN)/python -m tests.lowerings
	$(BIN)/python -m tests.lowerings --target h100
	$(BIN)/python -m tests.lowerings.collectives
	$(BIN)/python -m tests.models.for_targets
	$(BIN)/python -m tests.models.for_targets --target h100
	$(BIN)/python -m tests.models
	$(BIN)/python -m tests.models --pretrained

titan: .venv-titan/.ready
	.venv-titan/bin/python -m pytest -q -m long tests/distributed/test_titan.py

ray: .venv-ray/.ready
	.venv-ray/bin/python -m pytest -q -m long tests/distributed/test_ray.py

# The engines' ranks listen on every interface, so they get a network that has only loopback.
ALONE := HF_HUB_OFFLINE=1 unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh
vllm sglang: %: .venv-%/.ready
	.venv-$@/bin/python -m bench.servers
	$(ALONE) .venv-$@/bin/python -m pytest -q -m "long or smoke" tests/serving

bench-serving: .venv-vllm/.ready .venv-sglang/.ready
	.venv-vllm/bin/python -m bench.servers
	$(ALONE) .venv-vllm/bin/python -m bench.serving
	$(ALONE) .venv-vllm/bin/python -m bench.decoding

jobs: $(JOBS_VENV)/.jobs
	$(JOBS_VENV)/bin/python -m pytest -q -m long tests/jobs

versions: .venv-oldest/.ready .venv-newest/.ready
	for each in oldest newest; do \
		.venv-$$each/bin/python -c "import torch" && \
		.venv-$$each/bin/python -m pytest -q --numprocesses auto --dist loadfile $(CORE) || exit 1; \
	done

# The two ends of the ranges in pyproject.toml.
.venv-oldest/.ready: WITH_PYTHON = $(PYTHON)
.venv-oldest/.ready: VERSIONS = torch==2.11.0 jax==0.10.2 jaxlib==0.10.2
.venv-newest/.ready: WITH_PYTHON = $(NEWEST_PYTHON)
.venv-newest/.ready: VERSIONS = "torch==2.14.*" "jax==0.11.*"
.venv-oldest/.ready .venv-newest/.ready: pyproject.toml
	$(WITH_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(VERSIONS) expecttest pytest pytest-xdist transformers --editable .
	touch $@

# These libraries pin releases that conflict with each other's, or with those of the extras.
venv-titan venv-ray venv-vllm venv-sglang: venv-%: .venv-%/.ready
PIP = $(@D)/bin/python -m pip install --quiet
ON_THE_DEVICE = torch==2.13.0 jax==0.10.2 jaxlib==0.10.2 pytest pytest-xdist
FOR_TESTS = peft "lm_eval[api]"
REQUIREMENTS_OF = sed -n '/extra ==/d; s/^Requires-Dist: //p' $(@D)/lib/*/site-packages/$(1)-[0-9]*/METADATA

.venv-titan/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) $(ON_THE_DEVICE) --editable ".[torchtitan]" torchtitan==0.3.0
	touch $@

.venv-ray/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) $(ON_THE_DEVICE) --editable ".[ray]" "ray[data,serve,train]==2.61.*"
	touch $@

# From numba on, vLLM's requirements are for CUDA, audio and video.
.venv-vllm/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) --no-deps --only-binary :all: vllm==0.32.0
	$(call REQUIREMENTS_OF,vllm) | sed '/^numba/,$$d' > $(@D)/requirements.txt
	$(PIP) --no-warn-conflicts $(ON_THE_DEVICE) --editable ".[ray]" $(FOR_TESTS) --requirement $(@D)/requirements.txt
	touch $@

# SGLang's other requirements are for CUDA, or for a later torch.
NOT_FOR_SGLANG := cuda|nvidia|nvshmem|flashinfer|humming|quack|sgl-|sglang-kernel|tilelang|torch|timm|tml-
NOT_FOR_SGLANG := $(NOT_FOR_SGLANG)|decord|modelscope|py-spy|outlines|av=|datasets|numba
.venv-sglang/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) --no-deps --only-binary :all: sglang==1.0.1 torchvision==0.28.0
	$(call REQUIREMENTS_OF,sglang) | grep -Ev '^($(NOT_FOR_SGLANG))' > $(@D)/requirements.txt
	$(PIP) --no-warn-conflicts $(ON_THE_DEVICE) --editable . dill $(FOR_TESTS) --requirement $(@D)/requirements.txt
	touch $@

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
