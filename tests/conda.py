"""Installs conda-forge's builds, which are newer than Debian's and are made for older C libraries."""

import asyncio

import rattler

NEWEST_RDMA_CORE = 65


def install(prefix, *specs):
    """Returns `prefix`. The programs there find their libraries without LD_LIBRARY_PATH."""

    async def solve_and_install():
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(packages, prefix, show_progress=False)

    asyncio.run(solve_and_install())
    return prefix
