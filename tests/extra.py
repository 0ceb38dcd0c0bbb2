"""The tests that get the mark `extra`. CI has no time for them, so only `make test-extra` runs them."""

import re

PATTERNS = (
    # The other mode of the InfiniHost runs these. Traffic, faults and the engine's tests run on both.
    r"stock/test_(awkward|hangs|memory|programs|sanitizer|slots)\.py.*infinihost-tavor",
    # CI runs rdma-core's suite without a guest, on soft, connectx and infinihost.
    r"test_rdma_cores_suite_has_no_failure_of_ours",
    r"test_each_test_of_the_suite_has_its_expected_outcome\[(infinihost-tavor|connectx-roce)",
    # CI runs each of conda's MPIs once on each link layer and once on each of these adapters.
    r"test_mpi_runs_with_a_list_of_hosts_and_nothing_else\[(roce|ib connectx)-open_mpi_5",
    r"test_mpi_runs_with_a_list_of_hosts_and_nothing_else\[(ib|roce connectx)-mpich_4",
    r"test_on_a_connectx_ucx_checks_tags_puts_gets_and_atomics\[.*roce.*sleeping",
    # These compile every module a second time. CI installs and checks the wheel of its own build.
    r"test_the_manylinux_wheel",
)


def is_extra(test_id):
    return any(re.search(pattern, test_id) for pattern in PATTERNS)
