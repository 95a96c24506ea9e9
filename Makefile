PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: quickstart test test-long test-gpu lint protos check-protos docs check-docs site

quickstart: $(READY)
	$(BIN)/tfrl quickstart $(ARGS)

# Compiling is most of a tiny run's time, so here XLA optimizes little and processes share its work.
# oneDNN takes longer to set up a tiny op than to run it.
test: $(READY)
	cache=$$(mktemp -d) && trap 'rm -r "$$cache"' EXIT && \
	TF_ENABLE_ONEDNN_OPTS=0 XLA_FLAGS=--xla_backend_optimization_level=0 TFRL_CACHE=$$cache $(BIN)/pytest $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev,gpu]'
	$(BIN)/pytest -m gpu --numprocesses=0 --exitfirst tests/test_gpu.py $(ARGS)

test-long: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev,peers]'
	$(BIN)/pytest -m long $(ARGS)

lint: $(READY) check-protos check-docs site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# $(call generate,DIR) writes the stubs under DIR/tfrl/protos.
generate = $(BIN)/python -m grpc_tools.protoc -Itfrl/protos=protos \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	$(wildcard protos/*/*/*.proto)

protos: $(READY)
	$(call generate,.)

check-protos: $(READY)
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/tfrl/protos" tfrl/protos

docs: $(READY)
	$(BIN)/python docs/write_flags.py > docs/reference/flags.md

check-docs: $(READY)
	$(BIN)/python docs/write_flags.py | diff docs/reference/flags.md - || { echo 'Run `make docs`.'; exit 1; }

site: $(READY)
	$(BIN)/mkdocs build

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
