PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Stubs from this release load under every protobuf that the package allows. It pins protobuf, so it lives apart.
STUBS_VENV := .venv-stubs
VLLM_VENV ?= .venv-vllm
OLDEST_VENV ?= .venv-oldest
PROTOC := $(STUBS_VENV)/bin/python -m grpc_tools.protoc -I proto slotwise/v1/planner.proto

.PHONY: demo install test test-oldest test-vllm bench lint stubs check-stubs

demo: install
	$(BIN)/slotwise replay

install: $(VENV)/.installed

test: install
	$(BIN)/slotwise compile
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Two releases of Numba would keep replacing each other's cache.
test-oldest: export NUMBA_CACHE_DIR := $(abspath $(OLDEST_VENV))/kernels
test-vllm bench: export NUMBA_CACHE_DIR := $(abspath $(VLLM_VENV))/kernels

test-oldest: $(OLDEST_VENV)/.floors
	$(MAKE) test VENV=$(OLDEST_VENV)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/slotwise compile
	$(VLLM_VENV)/bin/pytest tests/engine tests/benchmarks

bench: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m tests.benchmarks.beside_vllm --plot docs/performance.png
	$(VLLM_VENV)/bin/python -m tests.benchmarks.observing
	$(VLLM_VENV)/bin/python -m tests.benchmarks.planner
	$(VLLM_VENV)/bin/python -m tests.benchmarks.fleet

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

$(VLLM_VENV)/.installed: tests/engine/install.sh pyproject.toml
	PYTHON=$(PYTHON) $< $(VLLM_VENV)
	touch $@
