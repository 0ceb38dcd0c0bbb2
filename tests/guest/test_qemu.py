"""The fetched QEMU, on a machine that also has the distribution's."""

from pathlib import Path

import pytest
from harness import run, softhca

from softhca.vm.debian import LIBRARIES
from softhca.vm.programs import find_qemu

pytestmark = pytest.mark.slow


def test_the_fetched_qemu_loads_none_of_the_machines_modules():
    machines = Path("/", LIBRARIES, "qemu")
    assert list(machines.glob("hw-*.so")), "install qemu-system-common"
    result = run("env", "LD_DEBUG=files", *find_qemu(None), "-device", "help")
    assert "vfio-user-pci" in result.stdout
    assert "/qemu/hw-usb-host.so" in result.stderr
    assert f"file={machines}/" not in result.stderr


def test_a_qemu_that_aborts_has_its_own_error_shown(tmp_path):
    qemu = tmp_path / "qemu"
    qemu.write_text("#!/bin/sh\necho 'Assertion failed.' >&2\nulimit -c 0\nkill -ABRT $$\n")
    qemu.chmod(0o755)
    result = softhca("vm", "--qemu", qemu, "--", "true", status=125)
    assert result.stderr == "softhca: qemu ended with signal 6 (Aborted): Assertion failed.\n"
