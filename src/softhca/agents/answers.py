"""The agents inside a node: what its firmware answers, by itself or when a driver hands it a MAD."""

from __future__ import annotations

from softhca.agents.pma import answer_pma
from softhca.agents.sma import answer_smp
from softhca.fabric.port import Port
from softhca.mad.messages import is_query, is_smp
from softhca.native import Buffer
from softhca.wire.mad import MAD_SIZE, Mad, MadClass, SmpAttribute
from softhca.wire.performance import PmaMad


def is_for_firmware(mad: Buffer) -> bool:
    if is_smp(mad):
        return is_query(mad) and mad.get(0, Mad.attribute) != SmpAttribute.SM_INFO
    return is_query(mad) and mad.get(0, Mad.mad_class) == MadClass.PERFORMANCE


def answer_in_place(port: Port, mad: Buffer, is_trusted: bool) -> bool:
    """Turns a MAD that is for the firmware into its response. Returns whether there is one."""
    if is_smp(mad):
        return answer_smp(port, mad, is_trusted)
    answer_pma(port, PmaMad.at(mad))
    return True


def answer_mad(port: Port, mad: bytes, slid: int | None) -> bytes | None:
    """Returns the response, if there is one. `slid` is the sender's, or None for a trusted local query."""
    message = Mad.parse(mad)
    if is_for_firmware(message) and answer_in_place(port, message, slid is None):
        return message.read(0, MAD_SIZE)
    return None


def change_port(port: Port, capabilities: int, reset_qkey_counter: bool) -> None:
    """What a driver, rather than a manager, may set."""
    if reset_qkey_counter:
        port.counters.qkey_violations = 0
    if capabilities != port.capabilities:
        port.capabilities = capabilities
        port.node.firmware.capabilities_changed(port)
