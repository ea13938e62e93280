PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-all test-cuda gpu-check lint docs

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[hf,eval,fp8,audio,s3,wandb,dev]'
	touch $@

demo: $(READY)
	$(BIN)/python launch/demo.py

test: lint
	$(PYTEST) -m 'not slow'

test-all: lint
	$(PYTEST)

test-cuda: $(READY)
	$(BIN)/python -m tests.cuda pytest --numprocesses 2 --dist loadfile -m gpu

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py $(PARTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m megatrain.commands.reference > docs/flags.md
