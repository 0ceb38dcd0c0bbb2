import conda
import pytest
from harness import ADAPTERS, watched_fabric


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def fabric(adapter):
    with watched_fabric(adapter=adapter) as fabric:
        yield fabric


@pytest.fixture(scope="module", params=ADAPTERS)
def shared_fabric(request):
    """One fabric for all tests of a file. Each of them must leave it as it found it."""
    with watched_fabric(adapter=request.param) as fabric:
        yield fabric


@pytest.fixture(scope="session")
def newest(tmp_path_factory):
    """The folder of conda-forge's rdma-core. A test that uses it must be marked `slow`."""
    return conda.install(tmp_path_factory.mktemp("rdma-core"), f"rdma-core {conda.NEWEST_RDMA_CORE}.*")
