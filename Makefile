PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TYPED := build/typed
SANITIZED := build/sanitized

.PHONY: setup test test-exhaustive demo lint sanitize

setup: $(INSTALLED)

# Installing compiles the kernels, so a change to them installs again.
$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard model/native/*.* model/native/isa/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

test: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not exhaustive"

test-exhaustive: setup
	$(BIN)/pytest -n 2 -m exhaustive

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

# mypy does not follow the mapping of folders to subpackages, so it reads links laid out like the wheel.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED)/jitney && mkdir -p $(TYPED)/jitney
	ln -s "$(CURDIR)"/src/jitney/* "$(CURDIR)"/model "$(CURDIR)"/decode "$(CURDIR)"/spec $(TYPED)/jitney
	cd $(TYPED) && "$(CURDIR)"/$(BIN)/mypy --config-file "$(CURDIR)"/pyproject.toml -p jitney
