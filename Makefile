# Needs Python 3.11 and g++ 11, or later ones. Everything else goes into .venv, or into the build cache.
PYTHON ?= python3
BIN := .venv/bin
NATIVE = $(shell find runtime passes examples benchmarks tests -name '*.cu' -o -name '*.hip' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

# Without bytecode, each of the tests' many commands would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest-cuda test-sycl lint format

demo: .venv/installed
	$(BIN)/instrument run --tool count examples/demo.cu
	$(BIN)/instrument run --tool memcheck examples/buggy.cu; test $$? = 66  # 66: it found the bug

test: .venv/installed-dev
	$(BIN)/pytest -n auto --dist worksteal $(PYTEST_FLAGS)

# The tests that lean most on CUDA's headers and programs, with the newest wheels that we take.
NEWEST := .venv/newest-cuda
WHEELS = $(shell grep -o 'cuda-toolkit\[[^"]*' pyproject.toml)
NEWEST_TESTS ?= tests/conformance tests/binary tests/initcheck \
	-k 'arithmetic or runtime.cu-default or fatbins or cub_may or tile_of_sums'
test-newest-cuda: .venv/installed-dev
	rm -rf $(NEWEST)
	$(BIN)/pip install --quiet --no-warn-conflicts --target $(NEWEST) '$(WHEELS)'
	INSTRUMENT_CUDA="$$PWD/$(NEWEST)/nvidia/cu13" $(BIN)/pytest -n auto $(NEWEST_TESTS) $(PYTEST_FLAGS)

# Installs Intel's DPC++ into the build cache, unless there is one: proprietary, and over 3 GB.
test-sycl: .venv/installed-dev
	$(BIN)/pytest --dpcpp -n auto --dist loadscope $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict instrument passes
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-dev
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed; name it, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	@touch $@ .venv/installed
