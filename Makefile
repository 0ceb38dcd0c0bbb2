# Each target installs what it needs: Debian packages (through sudo, if any is missing) and a virtual environment.
# CONTRIBUTING.md describes the targets that run tests.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
RESULTS := build/results
WHEEL := $$(echo build/wheel/softhca-*.whl)
SOURCES := $(shell find src native shim tools -type f ! -name '*.pyc' ! -name '*.so' ! -path '*.egg-info/*') setup.py
PYTEST := PATH="$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider
SIDE_BY_SIDE := --no-print-directory --jobs=3 --keep-going --output-sync

BUILD_PACKAGES := gcc libc6-dev python3-dev python3-venv
RUN_PACKAGES := $(BUILD_PACKAGES) libibverbs1 ibverbs-providers ibverbs-utils perftest
BENCH_PACKAGES := $(RUN_PACKAGES) ibsim-utils infiniband-diags iperf3 iproute2 opensm python3-pyverbs qperf \
	libibverbs-dev librdmacm-dev rdmacm-utils ucx-utils
TEST_PACKAGES := $(BENCH_PACKAGES) binutils busybox-static gdb git graphviz iputils-ping \
	libfabric-bin libopenmpi-dev libucx-dev openmpi-bin \
	bubblewrap hwloc-nox libhwloc-plugins pciutils pdsh \
	libnl-route-3-dev nftables prometheus-node-exporter strace tshark valgrind
SLOW_PACKAGES := $(TEST_PACKAGES) ipxe qemu-system-common

.PHONY: demo wheel quick test test-slow test-extra bench soak fuzz lint clean
.PHONY: in-place quick-engine quick-loss quick-others check check-first check-second measure run-soak run-fuzz

demo:
	scripts/install-packages $(RUN_PACKAGES)
	$(MAKE) $(BIN)/softhca
	$(BIN)/softhca pair -- ib_write_bw

wheel:
	scripts/install-packages $(BUILD_PACKAGES)
	$(MAKE) .venv/wheel-tools
	$(BIN)/python scripts/build_wheel.py $(FOR_PYTHON:%=--python %) dist

quick:
	scripts/install-packages $(BUILD_PACKAGES)
	$(MAKE) $(SIDE_BY_SIDE) quick-engine quick-loss quick-others lint

test:
	scripts/install-packages $(TEST_PACKAGES)
	$(MAKE) .venv/test-tools
	$(MAKE) $(SIDE_BY_SIDE) lint $(BIN)/softhca
	scripts/as-ordinary-user $(MAKE) check MARKS="not slow and not extra"

test-slow: SLOW_MARKS := slow and not extra
test-extra: SLOW_MARKS := extra
test-slow test-extra:
	scripts/install-packages $(SLOW_PACKAGES)
	$(MAKE) .venv/test-tools $(BIN)/softhca build/rdma-core
	scripts/as-ordinary-user sh -c '$(BIN)/softhca vm --fetch && $(MAKE) check MARKS="$(SLOW_MARKS)" ALSO_SECOND='

bench:
	scripts/install-packages $(BENCH_PACKAGES)
	$(MAKE) $(BIN)/softhca
	scripts/as-ordinary-user $(MAKE) measure

soak fuzz:
	scripts/install-packages $(RUN_PACKAGES) libibverbs-dev librdmacm-dev python3-pyverbs
	$(MAKE) $(BIN)/softhca
	scripts/as-ordinary-user $(MAKE) run-$@

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

# `make quick` runs the modules in src/ as they are. Only the native extension and the shim are built, beside them.
in-place: .venv/build-tools
	SOFTHCA_INTERPRETED=1 $(BIN)/python setup.py --quiet build_ext --inplace

quick-engine: in-place .venv/test-tools
	PYTHONPATH=src $(PYTEST) -q -m "not slow" tests/engine --ignore=tests/engine/test_loss.py

# This file takes about as long as all the others in its folder.
quick-loss: in-place .venv/test-tools
	PYTHONPATH=src $(PYTEST) -q -m "not slow" tests/engine/test_loss.py

quick-others: in-place .venv/test-tools
	PYTHONPATH=src $(PYTEST) -q -m "not slow and not compiles" tests/fuzz tests/translation

# Two pytest processes share the tests, in halves that take about as long as each other. The first has most files
# of tests/stock, or all of them if the second has guests to run. The second has everything else in tests/, so no file
# can be left out.
ALSO_SECOND := $(patsubst %,tests/stock/test_%.py,congestion explanations faults habits hosts limits machines memory \
	neighbours overwriting pci programs rails rdma_cm rdma_cm_older rdma_core roce sanitizer shutdown ssh sysfs tools)
FIRST := $(filter-out $(ALSO_SECOND),$(wildcard tests/stock/test_*.py))

check:
	$(MAKE) $(SIDE_BY_SIDE) check-first check-second

check-first:
	$(PYTEST) --durations=10 -m "$(MARKS)" $(FIRST)

check-second:
	$(PYTEST) --durations=10 -m "$(MARKS)" tests $(FIRST:%=--ignore=%)

# `make bench PARTS=all` adds the parts that take long. docs/performance.md describes PARTS, ROUNDS and BASELINE.
PARTS ?= data_path objects start management
ALL_PARTS := data_path objects start management connectx sanitizer crowds congestion between_machines guest growth plot

measure: $(BIN)/softhca
	$(BIN)/pip install -q "$(WHEEL)[bench]"
	set -e; for name in $(patsubst all,$(ALL_PARTS),$(PARTS)); do PATH="$$PATH:/usr/sbin" $(BIN)/python scripts/bench/$$name.py; done

run-soak: $(BIN)/softhca
	$(BIN)/python tests/soak.py $(SOAK)

# Coverage needs the interpreted modules. The inputs that it finds then go through a sanitized build, which also has
# the library for the target `shim`.
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $$(PYTHONPATH=tests $(BIN)/python -c 'import fuzz; print(*fuzz.targets())') shim
SANITIZED := PYTHONPATH=build/sanitized:tests PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)"

run-fuzz: $(BIN)/softhca
	$(BIN)/pip install -q "$(WHEEL)[fuzz]"
	rm -rf build/interpreted build/sanitized
	SOFTHCA_INTERPRETED=1 $(BIN)/pip install -q --no-deps --target build/interpreted .
	CFLAGS="-fsanitize=address" $(BIN)/pip install -q --no-deps --target build/sanitized .
	set -e; for name in $(filter-out shim,$(FUZZ_TARGETS)); do \
		PYTHONPATH=build/interpreted:tests $(BIN)/python -m fuzz.explore $$name $(RESULTS)/corpus/$$name \
			$(FUZZ_SECONDS) -timeout=60 -verbosity=0 -artifact_prefix=$(RESULTS)/corpus/$$name-; \
		$(SANITIZED) $(BIN)/python -m fuzz.replay $$name $(RESULTS)/corpus/$$name $(FUZZ_SECONDS); \
	done
ifneq ($(filter shim,$(FUZZ_TARGETS)),)
	PYTHONPATH=tests $(BIN)/python -m fuzz.shim build/sanitized/softhca/libsofthca_shim.so $(FUZZ_SECONDS)
endif

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/build-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/python scripts/requirements.py build run >$@.txt
	$(BIN)/pip install -q -r $@.txt
	touch $@

.venv/test-tools .venv/wheel-tools: .venv/%-tools: .venv/build-tools
	$(BIN)/python scripts/requirements.py $* >$@.txt
	$(BIN)/pip install -q -r $@.txt
	touch $@

# An isolated build would install Cython anew each time. Its files would then look changed, and every module would be
# compiled again.
$(BIN)/softhca: $(SOURCES) .venv/build-tools
	@echo Compiling the hot modules that have changed. All of them take a minute or two.
	rm -rf build/wheel
	$(BIN)/pip wheel -q --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(BIN)/pip install -q --force-reinstall --no-deps $(WHEEL)

# rdma-core's test suite is installed as documentation, which container images leave out.
build/rdma-core:
	mkdir -p build/apt/partial
	cd build/apt && apt-get -qq -o Dir::State::Lists="$$PWD" -o Dir::Cache="$$PWD" update \
		&& apt-get -qq -o Dir::State::Lists="$$PWD" -o Dir::Cache="$$PWD" download python3-pyverbs
	dpkg-deb -x build/apt/python3-pyverbs_*.deb $@
	rm -rf build/apt

clean:
	rm -rf build dist .venv src/*.egg-info
	find src -name '*.so' -delete
