import gc

import pytest
from rig import ADAPTERS, Rig

from softhca.api.options import TRACE_TOPICS
from softhca.trace import select_topics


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


@pytest.fixture(params=["soft", "connectx"])
def modern(request):
    """For what an InfiniHost lacks."""
    return Rig(request.param)


@pytest.fixture
def no_garbage_collector():
    """Only reference counting frees objects, as it does for a daemon's older ones."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def trace(caplog):
    """Turns every topic on. The lines are in `trace.messages`."""
    select_topics(TRACE_TOPICS)
    yield caplog
    select_topics(())
