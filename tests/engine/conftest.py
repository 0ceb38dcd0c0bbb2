import pytest
from rig import ADAPTERS, Rig


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def rig(adapter):
    return Rig(adapter)


@pytest.fixture
def soft():
    """For what only the soft adapter offers."""
    return Rig("soft")
