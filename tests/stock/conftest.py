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
    """For tests that leave it as they found it."""
    with watched_fabric(adapter=request.param) as fabric:
        yield fabric


@pytest.fixture(scope="session")
def newest(tmp_path_factory):
    """conda-forge's build. Its programs find its libraries by themselves."""
    return conda.install(tmp_path_factory.mktemp("rdma-core"), f"rdma-core {conda.NEWEST_RDMA_CORE}.*")
