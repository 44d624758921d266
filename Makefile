# Every target makes the virtual environment that it needs. To try another Python or jax:
#   make test PYTHON=python3.12 JAX=0.12.2 VENV=.venv-0.12.2
PYTHON ?= python3
VENV ?= .venv
JAX ?=
ARGS ?=

RUN := $(VENV)/bin/python -m
# The tests of one file share compiled code, so they share a worker.
PYTEST := JAX_PLATFORMS=$${JAX_PLATFORMS-cpu} $(RUN) pytest -n auto --maxprocesses 8 --dist loadfile
PINS := $(if $(JAX),jax==$(JAX) jaxlib==$(JAX))
NATIVE := $(wildcard $(addprefix jax_ops/_kernels/cpu/src/,*.cc *.h CMakeLists.txt))

# A plain `pip install` falls back to XLA if the C++ does not build. Here that is an error.
export JAX_OPS_REQUIRE_NATIVE = 1
MAKEFLAGS += --no-print-directory

.PHONY: demo test test-thorough test-slow lint bench programs pairs scores sinkhorn llama encoder performance training sanitize arm

demo: $(VENV)/built
	$(RUN) jax_ops demo

test: $(VENV)/has-test
	$(PYTEST) $(ARGS)

test-thorough: $(VENV)/has-test
	$(PYTEST) -m 'not slow and not arm' $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m 'slow and not arm' $(ARGS)

lint: $(VENV)/has-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

# PEERS=bench leaves the other libraries out.
PEERS ?= peers
bench: $(VENV)/has-$(PEERS)
	$(RUN) benchmarks.suite $(ARGS)

programs: $(VENV)/built
	$(RUN) benchmarks.programs $(ARGS)

# KeOps needs g++. PEERS=bench leaves the other libraries out here too.
pairs: $(VENV)/has-$(PEERS:peers=pairs)
	$(RUN) benchmarks.pairs $(ARGS)

# PEERS=bench leaves PyTorch out. The losses still need optax.
scores: $(VENV)/has-$(if $(filter peers,$(PEERS)),scores,training)
	$(RUN) benchmarks.scores $(ARGS)

sinkhorn: $(VENV)/has-examples
	$(RUN) examples.sinkhorn $(ARGS)

# Every figure of docs/performance.md, written into it.
performance: $(addprefix $(VENV)/has-,peers pairs scores llama-cpp)
	$(RUN) benchmarks.programs --rounds 7 --out build/bench
	$(RUN) benchmarks.pairs --out build/bench
	$(RUN) benchmarks.pairs --scaling --seconds 8 --out build/bench
	$(RUN) benchmarks.scores --out build/bench
	$(RUN) benchmarks.suite --rounds 9
	$(RUN) benchmarks.suite --default-allocator --peers jnp
	$(RUN) benchmarks.matmul --rounds 7
	$(RUN) benchmarks.llama
	$(RUN) benchmarks.cache --out build/bench
	$(RUN) benchmarks.page

llama: $(VENV)/has-llama
	$(RUN) benchmarks.llama $(ARGS)

encoder: $(VENV)/has-llama
	$(RUN) benchmarks.encoder $(ARGS)

training: $(VENV)/has-training
	$(RUN) benchmarks.training $(ARGS)

# These two run the CPU kernels outside XLA. `arm` needs g++-aarch64-linux-gnu and qemu-user.
CHECK := cmake -S jax_ops/_kernels/cpu/src -DJAX_OPS_FFI=OFF \
	-DJAX_OPS_CHECK="$(CURDIR)/tests/kernels/cpu/check.cc"

sanitize:
	$(CHECK) -B build/$@ -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	cmake --build build/$@ --parallel 4
	build/$@/check 1000

arm: $(VENV)/has-test
	$(CHECK) -B build/$@ -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_EXE_LINKER_FLAGS=-static
	cmake --build build/$@ --parallel 4
	qemu-aarch64 build/$@/check 200
	$(PYTEST) -m 'arm and not slow' tests/kernels/cpu

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml $(NATIVE) | $(VENV)/pyvenv.cfg
	$(RUN) pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/has-%: pyproject.toml $(NATIVE) | $(VENV)/pyvenv.cfg
	$(RUN) pip install --quiet --editable '.[$*]' $(PINS)
	touch $@ $(VENV)/built
