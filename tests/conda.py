"""Installs conda-forge's builds, which are newer than Debian's and are made for older C libraries."""

import asyncio

import rattler

NEWEST_RDMA_CORE = 65
OLDEST_GLIBC = "2.28"
SYSROOT = f"sysroot_linux-64 {OLDEST_GLIBC}.*"  # That glibc, with its headers.


def install(prefix, *specs):
    """Returns `prefix`. The programs there find their libraries without LD_LIBRARY_PATH."""

    async def solve_and_install():
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(packages, prefix, show_progress=False)

    asyncio.run(solve_and_install())
    return prefix


def sysroot(prefix):
    return prefix / "x86_64-conda-linux-gnu/sysroot"


def gcc_for_oldest_glibc(prefix):
    """The command that makes this machine's gcc build for the glibc in `prefix`, and not for its own."""
    root = sysroot(prefix)
    return ["gcc", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/lib64", f"-L{root}/usr/lib64"]
