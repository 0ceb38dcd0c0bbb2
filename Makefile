# Each target installs what it needs: Debian packages (through sudo, if any is missing) and a virtual environment.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
SOURCES := $(shell find src shim tools -type f ! -name '*.pyc' ! -path '*.egg-info/*') setup.py pyproject.toml

RUN_PACKAGES := gcc libc6-dev python3-dev python3-venv libibverbs1 ibverbs-providers ibverbs-utils perftest
BENCH_PACKAGES := $(RUN_PACKAGES) ibsim-utils infiniband-diags opensm qperf
TEST_PACKAGES := $(BENCH_PACKAGES) busybox-static gdb git graphviz iproute2 iputils-ping ipxe \
	libfabric-bin libopenmpi-dev librdmacm-dev openmpi-bin rdmacm-utils ucx-utils \
	libibverbs-dev prometheus-node-exporter python3-pyverbs tshark valgrind

.PHONY: demo test bench lint check check-stock check-others measure clean

demo:
	scripts/install-packages $(RUN_PACKAGES)
	$(MAKE) $(BIN)/softhca
	$(BIN)/softhca pair -- ib_write_bw

test:
	scripts/install-packages $(TEST_PACKAGES)
	scripts/as-ordinary-user $(MAKE) lint check

bench:
	scripts/install-packages $(BENCH_PACKAGES)
	scripts/as-ordinary-user $(MAKE) measure

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: $(BIN)/pytest build/rdma-core
	$(BIN)/softhca vm --fetch
	$(MAKE) -j2 -k --output-sync check-stock check-others

# Only the first half uses this machine's TCP ports, so the two can run side by side.
PORTLESS := tests/stock/test_programs.py tests/stock/test_rdma_core.py tests/stock/test_sysfs.py

check-stock:
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider tests/stock $(PORTLESS:%=--ignore=%)

check-others:
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest -p no:cacheprovider tests/engine tests/guest $(PORTLESS)

measure: $(BIN)/softhca
	PATH="$$PATH:/usr/sbin" $(BIN)/python scripts/bench.py
	PATH="$$PATH:/usr/sbin" $(BIN)/python scripts/bench_management.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/softhca: $(SOURCES) | $(BIN)/pip
	rm -rf build/wheel build/lib.*
	$(BIN)/pip wheel -q --no-deps --wheel-dir build/wheel .
	$(BIN)/pip install -q --force-reinstall build/wheel/softhca-*.whl

$(BIN)/pytest: $(BIN)/softhca
	$(BIN)/pip install -q "$$(echo build/wheel/softhca-*.whl)[test]"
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
