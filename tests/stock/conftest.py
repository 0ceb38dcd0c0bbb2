import pytest
from harness import ADAPTERS, watched_fabric


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def fabric(adapter):
    with watched_fabric(adapter=adapter) as fabric:
        yield fabric
