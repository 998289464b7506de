# Each target sets up what it needs, in one virtual environment for each version of torch.
# For example: make test TORCH=2.11.0 ARGS="-k optim"
TORCH ?= 2.13.0
PYTHON ?= python3
# Test files that run at once. Each starts up to four ranks. 0 runs them in pytest's own process.
JOBS ?= 2
VENV ?= .venv/torch-$(TORCH)
BIN := $(VENV)/bin
# The tests start many processes, and each would compile fshard's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test example lint format bench clean

# By default xdist leaves the files with the fewest tests for last. Those are the longest, so a core would idle.
test: $(VENV)/with-test
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder $(ARGS)

example: $(VENV)/with-examples
	$(BIN)/python examples/train_llama.py $(ARGS)

lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

format: $(VENV)/with-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/with-examples $(VENV)/with-hf
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .ruff_cache .pytest_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	@echo "Installing torch $(TORCH) and the $* extras. The first time takes a minute or more."
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[$*]"
	touch $@
