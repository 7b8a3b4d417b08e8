PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
INSTALLED := $(VENV)/installed
PYTEST := $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-slow lint conformance bench gpt2 clean

demo: $(INSTALLED)
	$(RUN) -m minormajor demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m pyright --pythonpath $(RUN)

# Needs the public test files in ../shared.
conformance: $(INSTALLED)
	$(RUN) ../shared/conformance.py interpreter --need 1 & first=$$!; \
	$(RUN) ../shared/conformance.py numpy --need 1; second=$$?; wait $$first && exit $$second
	$(RUN) ../shared/conformance.py native --need 1

bench: $(INSTALLED)
	$(RUN) benchmarks/speed.py numpy --first 0.2 --steady 1.7
	$(RUN) benchmarks/speed.py native --first 1 --steady 0.7 --worst 1.25

gpt2: $(INSTALLED)
	$(RUN) examples/gpt2.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
