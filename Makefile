PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
ANYSTEP := $(BIN)/python main.py

# The extra for this machine's NVIDIA GPU, or `base` if it has none. CUDA 13 needs driver 580 and a T4 or later.
DEVICE := $(or $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda" : "cuda12"); exit }'),base)

.PHONY: demo demo-bridge demo-restore test lint benchmark gpu-check gpu-check-tests gpu-check-training pod-check

demo: .venv/$(DEVICE)
	$(ANYSTEP) --config=configs/tim_digits.py --workdir=runs/tim_digits

demo-bridge: .venv/$(DEVICE)
	$(ANYSTEP) --config=configs/bridge_digits.py --workdir=runs/bridge_digits

# Without the LPIPS term, which would download VGG-16, and on one GPU, since its batch cannot be split.
demo-restore: .venv/$(DEVICE)
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} \
	$(ANYSTEP) --config=configs/bridge_restore.py --workdir=runs/restore --config.data.source=photographs \
		--config.loss_terms=none --config.steps=1500
	$(ANYSTEP) sample --workdir=runs/restore --mean --before --out=runs/restore/before_and_after.png

test: .venv/dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Our side of docs/speed.md. The defaults are for a GPU.
PRECISION ?= bfloat16
NETWORKS ?= tim_b4 tim_xl2_256
BENCHMARK = $(ANYSTEP) benchmark --config.precision=$(PRECISION)
batch = --config.batch_size=$(or $(BATCH),$(if $(findstring xl,$1),64,256))

benchmark: .venv/$(DEVICE)
	$(foreach config,$(NETWORKS),$(foreach derivative,jvp dde,$(BENCHMARK) --config=$(config) $(call batch,$(config)) \
		--config.derivative=$(derivative) --config.repa=none --config.transport=ot_fm --steps=1,8 $(FLAGS) &&)) true
	$(BENCHMARK) --config=bridge_edges2handbags --config.network=unet --config.data.image_size=32 --config.dropout=0 \
		--config.path=ddbm_vp --config.sampler=dbim $(call batch) --steps=5 $(FLAGS)

# See docs/gpu.md. SMALL=1 runs every command of it on tiny networks, on a CPU.
CHECK := runs/gpu_check/$(shell date +%Y%m%d_%H%M%S)
GPU_TESTS := tests/common/networks/backend tests/tim/test_parity.py tests/bridge/test_parity.py tests/test_accelerator.py
ifdef SMALL
CHECK_EXTRA := base
ON_DEVICE := JAX_PLATFORMS=cpu ANYSTEP_TEST_PLATFORM=cpu ANYSTEP_BACKEND=gpu XLA_FLAGS=--xla_backend_optimization_level=0
TESTS_FLAGS := -k 'test_network or test_in_chunks'
TINY := --config.batch_size=4 --config.optimizer=adamw
DIT_FLAGS := $(TINY) --config.network='dit(width=16, depth=1, heads=2, patch=4)'
UNET_FLAGS := $(TINY) --config.network='unet(channels=8, multipliers=(1,), blocks=1)' --config.data.image_size=8
TRAIN_FLAGS := $(DIT_FLAGS) --config.steps=2 --config.sample_every=0
SCORE_FLAGS := --count=100 --steps=1
else
CHECK_EXTRA := cuda
# With the platform named, JAX fails where it would fall back to the CPU.
ON_DEVICE := JAX_PLATFORMS=cuda,cpu ANYSTEP_TEST_PLATFORM=cuda,cpu
TESTS_FLAGS := -n 6 -k 'not import'
SCORE_FLAGS := --count=10000
endif
SHARING := $(ON_DEVICE) XLA_PYTHON_CLIENT_PREALLOCATE=false
TIMED = $(ON_DEVICE) $(ANYSTEP) benchmark >> $(CHECK)/benchmark.jsonl

gpu-check: .venv/dev .venv/$(CHECK_EXTRA)
	mkdir -p $(CHECK)
	$(MAKE) -j2 --output-sync CHECK=$(CHECK) gpu-check-tests gpu-check-training
	$(TIMED) --config=tim_b4 --config.repa=none --config.derivative=jvp --config.batch_size=256 $(DIT_FLAGS)
	$(TIMED) --config=tim_xl2_256 --config.repa=none --config.derivative=jvp --config.batch_size=64 $(DIT_FLAGS)
	$(TIMED) --config=bridge_folder $(UNET_FLAGS)
	@echo "The times are in $(CHECK)/benchmark.jsonl, and the pictures in $(CHECK)/tim_fashion/samples."

gpu-check-tests:
	$(SHARING) $(BIN)/python -m pytest -q $(GPU_TESTS) $(TESTS_FLAGS)

gpu-check-training:
	$(SHARING) $(ANYSTEP) --config=tim_fashion --workdir=$(CHECK)/tim_fashion $(TRAIN_FLAGS)
	$(SHARING) $(ANYSTEP) evaluate --workdir=$(CHECK)/tim_fashion $(SCORE_FLAGS)

# See docs/development.md. The namespaces leave only loopback, and end every service with the test.
pod-check: .venv/pod/installed
	unshare --net --pid --fork --kill-child --mount-proc .venv/pod/bin/python -m pytest -q -m pod tests/pod

# An environment of its own, with only what the docs install for that route.
.venv/pod/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -e '.[gcs,tfds]' gcp-storage-emulator
	touch $@

.venv/base: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/cuda .venv/cuda12: .venv/base pyproject.toml
	$(BIN)/pip install -q -e '.[$(@F)]'
	touch $@

# The tests compare our ports with PyTorch's. They use nothing of torch-fidelity that needs torchvision.
.venv/dev: .venv/base pyproject.toml
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	$(BIN)/pip install -q --no-deps torch-fidelity==0.4.0
	touch $@
