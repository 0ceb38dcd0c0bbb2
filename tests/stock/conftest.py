import pytest
from harness import ADAPTERS

from softhca import Fabric


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def fabric(adapter, capfd):
    with Fabric(adapter=adapter) as fabric:
        yield fabric
    assert "internal error" not in capfd.readouterr().err
