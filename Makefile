PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Few of the installed modules are ever imported, so pip compiles none. Python does so on first use.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: azurite compile demo test lint bench constraints

demo: .venv/core
	$(BIN)/silvic-ray score --model examples/model.txt --input examples/shards \
		--output build/demo --keep id --outputs score,class --engine ray --overwrite

# One small job fills Numba's cache. Otherwise every process of the first tests compiles the kernels.
compile: .venv/dev
	rm -rf build/compile
	$(BIN)/silvic-ray score --model examples/model.txt --input examples/shards \
		--output build/compile --engine inline --device cpu

# xdist would otherwise start with the files that have the most tests, and leave slow ones for last.
test: compile
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Microsoft's emulator of Azure Storage. The tests that need it are skipped without it.
azurite: | $(BIN)/python
	npm install --prefix .venv/azurite --silent --no-audit --no-fund --ignore-scripts azurite@3.38.0

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

# cuda-bindings is not pinned: the image needs its version 12, and the tests its version 13.
constraints:
	echo cuda-bindings | uv pip compile pyproject.toml --override - --no-emit-package cuda-bindings \
		--extra bench --extra gcs --extra azure --extra cuda12 \
		--universal --quiet --upgrade --python-version 3.12 --no-header --no-annotate --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(@F)]'
	touch $@
