PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo demo-bridge test lint benchmark

demo: .venv/base
	$(BIN)/python main.py --config=configs/tim_digits.py --workdir=runs/tim_digits

demo-bridge: .venv/base
	$(BIN)/python main.py --config=configs/bridge_digits.py --workdir=runs/bridge_digits

test: .venv/dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Our side of docs/speed.md. The defaults are the GPU column's.
BATCH ?= 256
PRECISION ?= bfloat16
NETWORKS ?= tim_b4 tim_xl2_256
BENCHMARK = $(BIN)/python main.py benchmark --config.precision=$(PRECISION)

benchmark: .venv/base
	for config in $(NETWORKS); do for derivative in jvp dde; do \
		$(BENCHMARK) --config=$$config --config.derivative=$$derivative --config.repa=none --config.transport=ot_fm \
			--config.batch_size=$(BATCH) --steps=1,8 $(FLAGS) || exit; \
	done; done
	$(BENCHMARK) --config=bridge_edges2handbags --config.network=unet --config.data.image_size=32 --config.dropout=0 \
		--config.path=ddbm_vp --config.sampler=dbim --config.batch_size=$(BATCH) --steps=5 $(FLAGS)

.venv/base: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

# The tests compare our ports with PyTorch's. They use nothing of torch-fidelity that needs torchvision.
.venv/dev: .venv/base pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps torch-fidelity==0.4.0
	touch $@
