PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LINKED := build/linked
SANITIZED := build/sanitized
ARM := build/arm
ARM_CXX := aarch64-linux-gnu-g++
H100 := build/h100
TEMPLATES := build/trl-1.20.0

# The tests start Python hundreds of times, and without bytecode each start compiles JAX or Ray again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-exhaustive test-arm deviceless demo lint docs linked sanitize

setup: $(INSTALLED)

# Installing compiles the kernels, so a change to them installs again. pip would take minutes to choose among boto's releases.
$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard model/native/*.* model/native/isa/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package jitney --editable ".[dev]"
	$(BIN)/python -c "import ray.dashboard.agent"  # Ray gives this 15 seconds to start, which is too few to compile it
	touch $@

# The tests read real chat templates from trl's wheel. Nothing imports it, so its dependencies are left out.
$(TEMPLATES): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ $(subst -,==,$(@F))

test: setup $(TEMPLATES)
	$(BIN)/pytest -n 2 --dist loadfile -m "not exhaustive"

test-exhaustive: setup $(TEMPLATES)
	$(BIN)/pytest -n 2 -m exhaustive

# XLA's GPU compiler, which must be of jaxlib's version, and NVIDIA's assembler. They need no driver.
$(H100): $(INSTALLED)
	rm -rf $@ && version=$$($(BIN)/python -c "import jaxlib.version as v; print(v.__version__)") && \
		$(BIN)/pip install --quiet --no-deps --no-compile --target $@ \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12

# Each back end takes a core.
deviceless: $(H100)
	printf '%s\n' xla pallas | PYTHONPATH=$(H100) xargs --max-args=1 --max-procs=2 \
		$(BIN)/python experiments/deviceless.py --limits tests/data/tiny-models/qwen35/model.gguf --rows 4 --tpu \
		--program speculate score --backend

demo: setup
	$(BIN)/jitney pull smollm2-135m
	$(BIN)/jitney generate smollm2-135m --chat --prompt "Why is the sky blue?" --max-tokens 96
	$(BIN)/jitney perplexity smollm2-135m README.md --context 512 --windows 2

# Python itself is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it intercepts.
sanitize: setup
	$(BIN)/cmake -S . -B $(SANITIZED) -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" -DJITNEY_SANITIZE=ON -DJITNEY_EMULATE=ON
	$(BIN)/cmake --build $(SANITIZED) --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 JITNEY_LIBRARY=$(SANITIZED)/libjitney_kernels.so \
		$(BIN)/pytest -n 2 tests/model/ops -k "not xla"

# On Debian or Ubuntu for x86-64, where it installs the cross compiler and the emulator if they are missing.
test-arm: setup
	{ command -v $(ARM_CXX) && command -v qemu-aarch64; } >/dev/null || \
		{ apt-get update && apt-get install --yes --no-install-recommends g++-aarch64-linux-gnu qemu-user; }
	$(BIN)/cmake -S . -B $(ARM) -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX)
	$(BIN)/cmake --build $(ARM) --parallel 2
	$(ARM_CXX) -std=c++17 -pthread tests/native/run_kernels.cc model/native/pool.cc -ldl -o $(ARM)/run_arm
	$(CXX) -std=c++17 -pthread tests/native/run_kernels.cc model/native/pool.cc -ldl -o $(ARM)/run_host
	JITNEY_ARM_BUILD=$(ARM) $(BIN)/pytest tests/native

# mypy and the API reference do not follow the mapping of folders to subpackages, so they read links laid out like the wheel.
linked:
	rm -rf $(LINKED)/jitney && mkdir -p $(LINKED)/jitney
	ln -s "$(CURDIR)"/src/jitney/* "$(CURDIR)"/model "$(CURDIR)"/decode "$(CURDIR)"/spec $(LINKED)/jitney

docs: setup linked
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

lint: setup linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKED) && "$(CURDIR)"/$(BIN)/mypy --config-file "$(CURDIR)"/pyproject.toml -p jitney
