PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Further arguments, such as: make run ARGS="--num-shards 2"
ARGS ?=
BIN := .venv/bin
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install run test test-slow test-clients test-deploy test-oldest test-newest fuzz soak lint bench bench-wide gpu-check proto

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt scripts/install.sh
	@sh scripts/install.sh "$(PYTHON)"
	@touch $@

run: install
	$(BIN)/launcher --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

# Other projects' clients get an environment of their own. The server that they call runs in .venv.
test-clients: .venv-clients/.installed
	PATH="$(abspath $(BIN)):$$PATH" .venv-clients/bin/python -m pytest tests/clients $(ARGS)

.venv-clients/.installed: .venv/.installed tests/clients/requirements.txt tests/clients/install.sh
	sh tests/clients/install.sh $(BIN)/python .venv-clients
	@touch $@

# Kubernetes' control plane, Prometheus and a bare Debian go in .deploy. It needs root, for namespaces.
test-deploy: install .deploy/.installed
	$(BIN)/pytest -m '' tests/deploy $(ARGS)

.deploy/.installed: tests/deploy/install.sh
	sh tests/deploy/install.sh .deploy
	@touch $@

# The tests on either end of pyproject.toml's ranges, with current test tools. Each takes a CUDA build of torch: 6 GB.
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: install
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-$*
	$(BIN)/uv pip compile --quiet --python .venv-$* --resolution $(RESOLUTION) --only-binary :all: \
		--extra otel pyproject.toml --output-file .venv-$*/versions.txt
	$(BIN)/uv pip install --python .venv-$* --compile-bytecode --constraint .venv-$*/versions.txt --editable '.[dev]'
	.venv-$*/bin/pytest $(IN_PARALLEL) $(ARGS)

# Each fuzzer runs for FUZZ_SECONDS, on inputs generated from FUZZ_SEED upwards.
FUZZ_SECONDS ?= 600
fuzz: install
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest tests/fuzz --numprocesses 2 -raP $(ARGS)

soak: install
	$(BIN)/python benchmarks/soak.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: install
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/race.py $(ARGS) -- $(BIN)/launcher --model-id MODEL --port PORT

bench-wide: install
	$(BIN)/python benchmarks/wide.py $(ARGS)

# Installs nothing, so that it runs with no network: it takes .venv if there is one, and this tree's code either way.
gpu-check:
	PYTHONPATH="$(subst $() ,:,$(abspath client kernels launcher proto router shard_server))$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# The stubs are committed. They come from an old protoc, since they run only on a protobuf at least as new as it.
proto: .protoc/.installed
	.protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/shoal_proto/*.proto

.protoc/.installed:
	$(PYTHON) -m venv .protoc
	.protoc/bin/python -m pip install --quiet grpcio-tools==1.71.0
	@touch $@
