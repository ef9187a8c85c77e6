# PYTHON only installs uv, and can be any version. uv finds or downloads the version in .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
LOCAL_UV := .uv/bin/uv
UV ?= $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(LOCAL_UV))
BIN := .venv/bin
INSTALL_STAMP := .venv/.installed-$(PYTHON_VERSION)

.PHONY: setup demo test lint docs constraints

setup: $(INSTALL_STAMP)

# Run from /, because a pyenv shim reads .python-version and fails if it does not have that version.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv==0.14.1

# TORCH=cpu takes the CPU build from PyTorch's index. Any other value of uv's --torch-backend works too.
# Without --compile-bytecode, every process compiles Dagster and torch again wherever PYTHONDONTWRITEBYTECODE is set.
$(INSTALL_STAMP): pyproject.toml constraints.txt | $(filter $(LOCAL_UV),$(UV))
	test -x $(BIN)/python$(PYTHON_VERSION) || $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv
	$(UV) pip install --python $(BIN)/python $(TORCH:%=--torch-backend %) --compile-bytecode \
		--constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/histoatlas demo
	@echo 'To have the histoatlas command in this shell: . $(BIN)/activate'

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Rewrite the tables of docs/features.md from the registry.
docs: setup
	$(BIN)/python docs/write_features.py

# Pin the latest releases that pyproject.toml allows, for every extra and platform, with no index URL or build tag.
constraints: | $(filter $(LOCAL_UV),$(UV))
	$(UV) pip compile pyproject.toml --quiet --upgrade --all-extras --universal --python-version $(PYTHON_VERSION) \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt
