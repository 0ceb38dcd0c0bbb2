# Each target installs what it needs: Debian packages (through sudo, if any is missing) and a virtual environment.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
RESULTS := build/results
WHEEL := $$(echo build/wheel/softhca-*.whl)
SOURCES := $(shell find src native shim tools -type f ! -name '*.pyc' ! -path '*.egg-info/*') setup.py pyproject.toml

RUN_PACKAGES := gcc libc6-dev python3-dev python3-venv libibverbs1 ibverbs-providers ibverbs-utils perftest
BENCH_PACKAGES := $(RUN_PACKAGES) ibsim-utils infiniband-diags iproute2 opensm python3-pyverbs qperf
TEST_PACKAGES := $(BENCH_PACKAGES) busybox-static gdb git graphviz iputils-ping ipxe \
	libfabric-bin libopenmpi-dev librdmacm-dev openmpi-bin rdmacm-utils ucx-utils \
	libibverbs-dev prometheus-node-exporter qemu-system-common strace tshark valgrind

.PHONY: demo test bench soak fuzz lint check check-stock check-others measure run-soak run-fuzz clean

demo:
	scripts/install-packages $(RUN_PACKAGES)
	$(MAKE) $(BIN)/softhca
	$(BIN)/softhca pair -- ib_write_bw

test:
	scripts/install-packages $(TEST_PACKAGES)
	scripts/as-ordinary-user $(MAKE) check

bench:
	scripts/install-packages $(BENCH_PACKAGES)
	scripts/as-ordinary-user $(MAKE) measure

soak fuzz:
	scripts/install-packages $(RUN_PACKAGES) python3-pyverbs
	scripts/as-ordinary-user $(MAKE) run-$@

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: $(BIN)/pytest build/rdma-core
	$(MAKE) -j3 -k --output-sync lint check-stock check-others

# Only the first half uses this machine's TCP ports, so the two can run side by side.
PORTLESS := $(patsubst %,tests/stock/test_%.py,habits neighbours programs rdma_core sysfs)

check-stock:
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider tests/stock $(PORTLESS:%=--ignore=%)

check-others:
	$(BIN)/softhca vm --fetch
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider tests/engine tests/fuzz tests/guest $(PORTLESS)

BENCHMARKS := data_path crowds guest start management

measure: $(BIN)/softhca
	$(BIN)/pip install -q "$(WHEEL)[bench]"
	set -e; for name in $(BENCHMARKS); do PATH="$$PATH:/usr/sbin" $(BIN)/python scripts/bench/$$name.py; done
	mkdir -p $(RESULTS)
	$(BIN)/python scripts/bench/plot.py $(RESULTS)/performance.svg

run-soak: $(BIN)/softhca
	$(BIN)/python tests/soak.py

# Coverage needs the interpreted modules. The inputs that it finds then go through a sanitized build.
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= uverbs queue_entries memory_changes umad rdma_cm roce vfio_user topology
SANITIZED := PYTHONPATH=build/sanitized:tests PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)"

run-fuzz: $(BIN)/softhca
	$(BIN)/pip install -q "$(WHEEL)[fuzz]"
	rm -rf build/interpreted build/sanitized build/lib.*
	SOFTHCA_INTERPRETED=1 $(BIN)/pip install -q --no-deps --target build/interpreted .
	rm -rf build/lib.*
	CFLAGS="-fsanitize=address" $(BIN)/pip install -q --no-deps --target build/sanitized .
	set -e; for name in $(FUZZ_TARGETS); do \
		PYTHONPATH=build/interpreted:tests $(BIN)/python -m fuzz.explore $$name $(RESULTS)/corpus/$$name \
			-max_total_time=$(FUZZ_SECONDS) -timeout=60 -verbosity=0 -artifact_prefix=$(RESULTS)/corpus/; \
		$(SANITIZED) $(BIN)/python -m fuzz.replay $$name $(RESULTS)/corpus/$$name $(FUZZ_SECONDS); \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/softhca: $(SOURCES) | $(BIN)/pip
	@echo Compiling the hot modules. This takes a minute or two.
	rm -rf build/wheel build/lib.*
	$(BIN)/pip wheel -q --no-deps --wheel-dir build/wheel .
	$(BIN)/pip install -q --force-reinstall build/wheel/softhca-*.whl

$(BIN)/pytest: $(BIN)/softhca
	$(BIN)/pip install -q "$(WHEEL)[test]"
	touch $@

# rdma-core's test suite is installed as documentation, which container images leave out.
build/rdma-core:
	mkdir -p build/apt/partial
	cd build/apt && apt-get -qq -o Dir::State::Lists="$$PWD" -o Dir::Cache="$$PWD" update \
		&& apt-get -qq -o Dir::State::Lists="$$PWD" -o Dir::Cache="$$PWD" download python3-pyverbs
	dpkg-deb -x build/apt/python3-pyverbs_*.deb $@
	rm -rf build/apt

clean:
	rm -rf build .venv src/*.egg-info
