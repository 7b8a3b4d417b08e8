PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
INSTALLED := $(VENV)/installed
export MINORMAJOR_CACHE := off
PYTEST := $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist loadfile

MINUTES ?= 5
# `make test-arm` runs every Nth case of each test, and every Nth conformance program.
ARM_TESTS ?= 12
ARM_ROWS ?= 32
NATIVE := -m "not slow" -k "runtime or native"
LOOP_TESTS := tests/test_properties.py tests/test_long_sums.py tests/runtime/loops tests/runtime/products
LIBRARY_TESTS := tests/runtime/library tests/runtime/linalg
ARM_PYTHON := MINORMAJOR_CPU=host HOST_PYTHON=$(RUN) .ci/arm-python
ARM_PYTEST := $(ARM_PYTHON) -m pytest -q --every $(ARM_TESTS) $(NATIVE)

.PHONY: demo test test-slow test-widths test-arm fuzz lint conformance bench smollm clean

demo: $(INSTALLED)
	$(RUN) -m minormajor demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow || [ $$? = 5 ]  # pytest's status when no test is marked

# Each vector width, on any x86 CPU.
test-widths: $(INSTALLED)
	for level in sse4 avx2 avx512; do \
	    MINORMAJOR_CPU=$$level $(PYTEST) $(NATIVE) $(LOOP_TESTS) $(LIBRARY_TESTS) || exit; \
	done

# Under QEMU, which is slow enough to call for a sample. Needs the public test files in ../shared.
test-arm: $(INSTALLED)
	$(ARM_PYTHON) -c "import minormajor"
	$(RUN) -m pytest -q -rs tests/runtime/export -k aarch64  # these need gcc-aarch64-linux-gnu
	$(ARM_PYTEST) $(LOOP_TESTS) & first=$$!; \
	$(ARM_PYTHON) ../shared/conformance.py native --need 1 --every $(ARM_ROWS) && \
	$(ARM_PYTEST) $(LIBRARY_TESTS) tests/runtime/llvm/test_math.py; \
	second=$$?; wait $$first && exit $$second

# SEED=n repeats one program.
fuzz: $(INSTALLED)
	$(RUN) tests/support/fuzz.py --minutes $(MINUTES) $(if $(SEED),--seed $(SEED))

lint: $(INSTALLED)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m pyright --pythonpath $(RUN)

# Needs the public test files in ../shared.
conformance: $(INSTALLED)
	$(RUN) ../shared/conformance.py interpreter --need 1 & first=$$!; \
	$(RUN) ../shared/conformance.py numpy --need 1; second=$$?; wait $$first && exit $$second
	$(RUN) ../shared/conformance.py native --need 1
	$(RUN) ../shared/libraries.py native --check

bench: $(INSTALLED)
	$(RUN) benchmarks/speed.py numpy --first 0.2 --steady 1.7
	$(RUN) benchmarks/speed.py native --first 0.5 --steady 0.35 --worst 1.25

smollm: $(INSTALLED)
	$(RUN) examples/smollm.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable '.[dev]'
	$(RUN) -m compileall -q ir passes runtime frontend  # pip leaves that out of an editable install
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
