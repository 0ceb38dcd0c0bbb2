import asyncio

import pytest
import rattler
from harness import ADAPTERS, watched_fabric

NEWEST = 65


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

    async def install():
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], [f"rdma-core {NEWEST}.*"], virtual_packages=machine)
        await rattler.install(packages, prefix, show_progress=False)

    prefix = tmp_path_factory.mktemp("rdma-core")
    asyncio.run(install())
    return prefix
