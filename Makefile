# Needs only Python 3.11 or later. Choose another with: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
DENO := cd jaxlog_tracking/views/page && DENO_NO_UPDATE_CHECK=1 $(abspath $(BIN))/deno
UNLESS_SLOW := $(if $(SLOW),,-m "not slow")
# Many tests start a process, and without cached bytecode each would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

# The tests of the numbers that the device computes: reducers, precision, histograms, large arrays and watching.
NUMERICS := tests/buffers tests/tree integrations/test_scaled_arrays.py
# The parts that never import JAX. Their tests are in the folders of the same names, in tests/ and integrations/.
WITHOUT_JAX := analysis backends cli health runs views
IGNORE_WITHOUT_JAX := $(foreach part,$(WITHOUT_JAX),--ignore tests/$(part) --ignore integrations/$(part))
# The tests that lean most on JAX's insides.
JAX_CORE := tests/tracing tests/buffers/test_reducers.py tests/buffers/test_accelerators.py integrations/test_probe.py \
	$(addprefix tests/tracker/test_,jit.py scan.py log_steps.py repeated_writes.py)
# .ci/run has run the tests of numerics already, and never leaves out the test of a guarantee.
CI_ARGS := $(addprefix --ignore ,$(NUMERICS)) $(if $(SLOW),,-m "not slow or guarantee")
# pytest does not apply --ignore to a folder that testpaths names, so integrations/ is left out of those.
EVERYDAY_ARGS := -o testpaths="tests jaxlog_tracking" $(addprefix --ignore ,$(NUMERICS))

.PHONY: demo test test-numerics test-jax test-tracing test-lowest test-setup check check-install docs bench gpu

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

# SLOW=1 adds the tests that are marked slow, those against outside systems, and those of test-numerics.
test: $(VENV)/test.installed
	$(PYTEST) $(UNLESS_SLOW) $(if $(SLOW)$(IN_CI),,$(EVERYDAY_ARGS)) $(if $(IN_CI),$(CI_ARGS)) $(PYTEST_ARGS)

# conftest.py trades XLA's optimisation for quick compiling, unless XLA_FLAGS is set. Optimised code can round
# differently, so this runs the code that users get.
test-numerics: $(VENV)/test.installed
	XLA_FLAGS= $(PYTEST) $(NUMERICS) $(UNLESS_SLOW) $(PYTEST_ARGS)

# The tests that are worth repeating with another version of JAX. SLOW=1 makes that all that use JAX.
test-jax: $(VENV)/test.installed
	$(PYTEST) $(if $(SLOW),$(IGNORE_WITHOUT_JAX) -m "not slow or slow(every_jax=True)",$(JAX_CORE) $(UNLESS_SLOW)) $(PYTEST_ARGS)

# For trying one of JAX's flags: make test-tracing JAX_FLAGS="JAX_ENABLE_CHECKS=1"
test-tracing: $(VENV)/test.installed
	$(JAX_FLAGS) $(PYTEST) tests/tracing $(UNLESS_SLOW) $(PYTEST_ARGS)

# With the lowest version of each dependency that pyproject.toml allows, in an environment of its own. The test tools
# have no lower bounds, so they come second, at the newest versions that leave those dependencies as they are.
LOWEST := .venv-lowest
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --all-extras --no-deps pyproject.toml -o $(LOWEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/floors.txt --editable ".[all]" --group test
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) $(UNLESS_SLOW) $(PYTEST_ARGS)

# Installs, and caches the bytecode of what the tests import, which each test process would otherwise compile at once.
# A test file that cannot be imported is reported when the tests run.
test-setup: $(VENV)/test.installed
	-$(BIN)/pytest --collect-only $(PYTEST_ARGS) >/dev/null

check: $(VENV)/check.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DENO) lint
	$(DENO) fmt --check
	$(DENO) check script/main.js
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

check-install: | $(BIN)/uv
	bash .ci/check-install $(BIN)/uv

docs: $(VENV)/check.installed
	$(BIN)/mkdocs serve

bench: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.logging_cost $(BENCH_ARGS)

# On a machine with a GPU, in an environment whose JAX can use it: make gpu BIN=path/to/its/bin
gpu:
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(BIN)/python -m pytest -q -n 4 tests/buffers tests/tree/test_watch_optimizer.py tests/tracker/test_jit.py tests/tracker/test_scan.py
	$(BIN)/python -m benchmarks.logging_cost --sections loops large_arrays scan --keys 100 --workloads tiny --rounds 5 --skip nnx.MultiMetric
	$(BIN)/python -m benchmarks.watch --sections by_hand health --first-calls 1

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/demo.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[serve]" --group demo
	touch $@

$(VENV)/%.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[all]" --group $*
	touch $@
