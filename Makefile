PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo demo-bridge test lint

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

.venv/base: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

# The tests compare our ports with PyTorch's. They use nothing of torch-fidelity that needs torchvision.
.venv/dev: .venv/base pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps torch-fidelity==0.4.0
	touch $@
