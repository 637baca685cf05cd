# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TF_VENV ?= $(VENV)-tensorflow
CENSUS_VENV ?= $(VENV)-census
VERSIONS_ROOT ?= $(VENV)-versions
ARM_ROOT ?= $(VENV)-arm
export PATH := $(abspath $(BIN)):$(PATH)
# Python compiles only the modules that are used, and keeps them. Compiling all at install takes minutes.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Random programs seldom repeat, and would push the user's own kernels out of the cache on disk.
fuzz fuzz-programs fuzz-loops op-database: export ANYORDER_CACHE = 0

.PHONY: demo test test-full fuzz fuzz-programs fuzz-loops op-database lint bench census gpu-check
.PHONY: test-installed test-versions test-arm test-tensorflow bench-tensorflow

demo: $(VENV)/has-demo
	$(BIN)/python -m anyorder.demo $(ARGS)

# The two workers share the cores, so their idle threads must not spin.
test: $(VENV)/has-test
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# Adds the tests that take minutes or gigabytes.
test-full: export ANYORDER_FULL_LENGTH_TESTS = 1
test-full: test

# The long run of random cells.
fuzz: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m support.fuzzing $(ARGS)

# The long run of random Python programs.
fuzz-programs: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m support.programs $(ARGS)

# The long run of random loops in random callers, fused and as written.
fuzz-loops: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m support.programs.loops $(ARGS)

# Compares every op in PyTorch's database, fused, with the op itself, and writes the manual's list.
op-database: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m support.op_database $(or $(ARGS),--page docs/ops.md)

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m anyorder.bench $(ARGS)

# Loops from public packages, with and without `fuse`. ARGS="--chart docs/census.png" redraws the manual's chart.
census: $(CENSUS_VENV)/has-census
	$(CENSUS_VENV)/bin/python -m anyorder.bench.census $(ARGS)

# Unlike the others, this uses the Python that it finds, as on a stock PyTorch GPU image.
gpu-check:
	PYTHON=$(PYTHON) bash tests/gpu_check.sh $(ARGS)

# As a new user has it: installed outside the checkout, beside the newest of everything.
test-installed: $(VERSIONS_ROOT)/uv/bin/uv
	PYTHON=$(PYTHON) bash tests/versions/installed.sh $(VERSIONS_ROOT) as-a-user $(ARGS)

# Pairs of Python and torch, which hold each supported release of both. `make test` has torch 2.13.
VERSIONS ?= 3.10:2.10 3.11:2.11 3.12:2.12 3.13:2.14 3.14:2.15 3.15:newest
test-versions: $(VERSIONS_ROOT)/uv/bin/uv
	failed=; for pair in $(VERSIONS); do \
	  bash tests/versions/installed.sh $(VERSIONS_ROOT) $$pair $(ARGS) || failed="$$failed $$pair"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

$(VERSIONS_ROOT)/uv/bin/uv:
	$(PYTHON) -m venv $(VERSIONS_ROOT)/uv
	$(VERSIONS_ROOT)/uv/bin/pip $(INSTALL) uv

# Real aarch64 Python and the lowest torch that we support, under emulation. It needs Debian's apt.
ARM_TESTS := tests_arm tests/cpu/test_ops.py -k "not narrowest and not bundles"
test-arm: $(ARM_ROOT)/python
	PYTHONPATH=src OMP_WAIT_POLICY=PASSIVE $(ARM_ROOT)/python -m pytest -q $(or $(ARGS),$(ARM_TESTS))

$(ARM_ROOT)/python: tests_arm/install.sh
	PYTHON=$(PYTHON) bash tests_arm/install.sh $(ARM_ROOT)

test-tensorflow: $(TF_VENV)/has-tensorflow
	$(TF_VENV)/bin/python -m pytest -q tests_tensorflow $(ARGS)

bench-tensorflow: $(TF_VENV)/has-tensorflow
	$(TF_VENV)/bin/python -m anyorder.bench --sections tensorflow $(ARGS)

# TensorFlow and the census pin many packages, so each has its own environment, which borrows torch from the main one.
PURELIB := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
define borrowing
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(PURELIB))')" > "$$($(@D)/bin/python $(PURELIB))/main.pth"
	$(@D)/bin/pip $(INSTALL) -c constraints.txt -e ".[$(1)]"
endef

$(TF_VENV)/has-tensorflow: $(VENV)/has-test
	$(call borrowing,tensorflow)
	touch $@

# These four ask for torchvision, torchaudio, FLANN or NumPy 1, which their loops do not need.
$(CENSUS_VENV)/has-census: $(VENV)/has-test
	$(call borrowing,census)
	$(@D)/bin/pip $(INSTALL) --no-deps dnc pfhedge speechbrain spikingjelly
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip $(INSTALL) -c constraints.txt -e ".[$*]"
	touch $@
