PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Stubs from this release load under every protobuf that the package allows. It pins protobuf, so it lives apart.
STUBS_VENV := .venv-stubs
# The whole engine is tested on the newest release of vLLM, and on the last that has the V1 runner.
VLLM_NEWEST := 0.36.0
VLLM_V1 := 0.33.0
VLLM_RELEASES ?= $(VLLM_NEWEST) $(VLLM_V1)
VLLM_TESTS := $(VLLM_RELEASES:%=test-vllm-%)
OLDEST_VENV ?= .venv-oldest
PROTOC := $(STUBS_VENV)/bin/python -m grpc_tools.protoc -I proto slotwise/v1/planner.proto
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo install install-vllm test test-quick test-oldest test-engines test-gaudi test-vllm $(VLLM_TESTS)
.PHONY: bench lint stubs check-stubs

demo: install
	$(BIN)/slotwise replay

install: $(VENV)/.installed

test: install
	$(BIN)/slotwise compile
	$(PYTEST)

test-quick: install
	$(BIN)/slotwise compile
	$(PYTEST) -m "not slow"

# Two releases of Numba would keep replacing each other's cache.
test-oldest: export NUMBA_CACHE_DIR := $(abspath $(OLDEST_VENV))/kernels
test-oldest: $(OLDEST_VENV)/.floors
	$(MAKE) test VENV=$(OLDEST_VENV)

test-engines: install
	SLOTWISE_TEST_RELEASES=1 $(BIN)/pytest tests/releases

# In the environment of $(PYTHON), which needs this package with its test extra. It skips without vllm-gaudi.
test-gaudi:
	$(PYTHON) -m pytest --numprocesses 2 tests/gaudi_host

# The folder of an environment's kernels. Environments that have the same Numba share one.
kernels = $(CURDIR)/.venv-kernels/numba-$$($(1)/bin/python -c 'import numba; print(numba.__version__)')

install-vllm: $(VLLM_RELEASES:%=.venv-vllm-%/.installed)

test-vllm: $(VLLM_TESTS)

$(VLLM_TESTS): test-vllm-%: .venv-vllm-%/.installed
	NUMBA_CACHE_DIR="$(call kernels,$(<D))" $(<D)/bin/slotwise compile
	NUMBA_CACHE_DIR="$(call kernels,$(<D))" $(<D)/bin/pytest tests/engine tests/benchmarks tests/releases/test_installed.py

BENCH = NUMBA_CACHE_DIR="$(call kernels,$(<D))" $(<D)/bin/python -m
bench: export SLOTWISE_BENCH_NEWEST := $(abspath .venv-vllm-$(VLLM_NEWEST))/bin/python
bench: .venv-vllm-$(VLLM_V1)/.installed .venv-vllm-$(VLLM_NEWEST)/.installed
	$(BENCH) tests.benchmarks.beside_vllm --plot docs/performance.png
	$(BENCH) tests.benchmarks.beside_gaudi
	$(BENCH) tests.benchmarks.observing --rounds 1
	$(BENCH) tests.benchmarks.planner
	$(BENCH) tests.benchmarks.fleet --rounds 1 --steps 100000

lint: $(VENV)/.lint-installed check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	buf lint

stubs: $(STUBS_VENV)/.installed
	$(PROTOC) --python_out=proto --pyi_out=proto --grpc_python_out=proto

check-stubs: $(STUBS_VENV)/.installed
	out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && \
	$(PROTOC) --python_out="$$out" --pyi_out="$$out" --grpc_python_out="$$out" && \
	diff -r -x __init__.py -x __pycache__ -x '*.proto' "$$out/slotwise/v1" proto/slotwise/v1

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/.lint-installed: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[lint]'
	touch $@

# The package's own dependencies at their floors, and whatever test tools go with those.
$(OLDEST_VENV)/.floors: pyproject.toml
	$(PYTHON) -m venv $(OLDEST_VENV)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< >$(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/pip install --quiet --constraint $(OLDEST_VENV)/floors.txt --editable '.[test]'
	touch $@ $(OLDEST_VENV)/.installed

$(STUBS_VENV)/.installed:
	$(PYTHON) -m venv $(STUBS_VENV)
	$(STUBS_VENV)/bin/pip install --quiet grpcio-tools==1.63.0 'setuptools<80'
	touch $@

.venv-vllm-%/.installed: tests/engine/install.sh pyproject.toml
	PYTHON=$(PYTHON) $< $(@D) $*
	touch $@
