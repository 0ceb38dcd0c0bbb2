"""Finds the device and the port that a request names."""

from softhca.host.netlink.dispatch import NetlinkRequest
from softhca.host.netlink.messages import NumberAttribute, ReceivedAttributes
from softhca.host.netlink.rdma import abi
from softhca.verbs.device import Device
from softhca.verbs.errors import invalid


class NldevRequest(ReceivedAttributes):
    def __init__(self, request: NetlinkRequest) -> None:
        super().__init__(request.payload)
        self.host = request.host

    def require(self, attribute: NumberAttribute) -> int:
        if (value := self.number(attribute)) is None:
            raise invalid(f"the request lacks attribute {attribute.raw.number}")
        return value

    def device(self) -> Device:
        index = self.require(abi.DEV_INDEX)
        for device in self.host.devices.values():
            if device.index == index:
                return device
        raise invalid(f"no device has the index {index}")

    def port(self) -> int:
        port = self.require(abi.PORT_INDEX)
        self.device().check_port(port)
        return port

    def optional_port(self) -> int | None:
        return None if self.number(abi.PORT_INDEX) is None else self.port()


def identify(device: Device) -> bytes:
    """The attributes with which each answer about a device begins."""
    return abi.DEV_INDEX(device.index) + abi.DEV_NAME(device.name)
