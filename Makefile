PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test guard lint docs figures benchmark gpu installs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/clforget run quickstart

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

guard: install
	$(BIN)/pytest --numprocesses 2 benchmarks/test_real_weights.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build --strict

installs: install
	bash .ci/installs

figures: install
	$(BIN)/python benchmarks/figures.py $(ONLY)

benchmark: install
	$(BIN)/python benchmarks/speed.py

gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/large.py speed --job 2048 --job 8192
	$(BIN)/python benchmarks/large.py memory
