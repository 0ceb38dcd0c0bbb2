"""Tells a library which file in /dev/infiniband to open. Linux calls such a file a character device."""

import os
from errno import ENOENT, EOPNOTSUPP

from softhca.host import node_files
from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NetlinkMessage
from softhca.host.netlink.rdma import abi
from softhca.host.netlink.rdma.request import NldevRequest
from softhca.host.node_files import CM_FILE, ISSM_FILES, UMAD_FILES, UVERBS_FILES, FileSeries
from softhca.host.umad import abi as umad_abi
from softhca.verbs.errors import VerbError, invalid

SERIES = {series.stem: series for series in (UVERBS_FILES, UMAD_FILES, ISSM_FILES)}


def describe_file(name: str, major: int, minor: int, abi_version: int) -> bytes:
    return abi.CHARDEV(os.makedev(major, minor)) + abi.CHARDEV_ABI(abi_version) + abi.CHARDEV_NAME(name)


def describe_file_of_device(asked: NldevRequest, series: FileSeries) -> bytes:
    """A device has one file for verbs, and each of its ports has one of each other series."""
    device = asked.device()
    names = [name for name, its in asked.host.files.adapters[device].device_files.items() if its is series]
    if series is UVERBS_FILES:
        if asked.optional_port() is not None:
            raise invalid("the file for verbs belongs to no port")
        interface = device.user_interface
        name, abi_version = names[0], interface.abi_version
        driver = abi.UVERBS_DRIVER_ID(interface.driver_id)
    elif series is ISSM_FILES and not device.protocol(asked.port()).has_smi:
        raise VerbError(EOPNOTSUPP, "a RoCE port has no subnet manager")
    else:
        name, abi_version, driver = names[asked.port() - 1], umad_abi.ABI_VERSION, b""
    minor = series.first_minor + int(name.removeprefix(series.stem))
    return driver + describe_file(name, node_files.INFINIBAND_MAJOR, minor, abi_version)


def get_device_file(request: NetlinkRequest) -> NetlinkMessage:
    asked = NldevRequest(request)
    if (stem := asked.text(abi.CHARDEV_TYPE)) is None:
        raise invalid("the request names no kind of file")
    device = None if asked.number(abi.DEV_INDEX) is None and asked.optional_port() is None else asked.device()
    if stem == CM_FILE and device is None:
        payload = describe_file(CM_FILE, node_files.CM_MAJOR, node_files.CM_MINOR, node_files.CM_ABI_VERSION)
    elif stem in SERIES and device is not None:
        payload = describe_file_of_device(asked, SERIES[stem])
    elif stem == CM_FILE or stem in SERIES:
        raise VerbError(EOPNOTSUPP, f"the file {CM_FILE} belongs to no device, and each other file to one")
    else:
        raise VerbError(ENOENT, "there is no such kind of file")
    return NetlinkMessage(request.kind, payload)
