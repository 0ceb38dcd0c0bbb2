"""The entry to a node's two agents: the subnet management agent (SMA) and the performance agent (PMA)."""

from __future__ import annotations

from softhca.agents.pma import answer_pma
from softhca.agents.sma import answer_smp
from softhca.fabric.port import Port
from softhca.mad.messages import is_for_firmware, is_smp, message_of
from softhca.mad.tracing import trace_handled
from softhca.trace import TRACE_MAD
from softhca.wire.mad import MAD_SIZE, Mad, Method, Smp
from softhca.wire.performance import PmaMad


def answer_in_place(port: Port, mad: Mad, is_local: bool) -> bool:
    """Turns a management datagram (MAD) for the firmware into its response. Returns whether there is one.

    A local MAD is a driver's query of its own adapter. It needs no management key (M_Key), and is not traced.
    """
    if mad.method == Method.TRAP_REPRESS:
        port.node.firmware.repress_trap(mad.transaction)
        return False
    is_answered = True
    if is_smp(mad):
        is_answered = answer_smp(port, Smp.at(mad), is_local)
    else:
        answer_pma(port, PmaMad.at(mad))
    if TRACE_MAD.is_on and not is_local:
        action = "firmware answers with" if is_answered else "firmware finds a wrong M_Key and ignores"
        trace_handled(port.node.place, action, mad)
    return is_answered


def answer_mad(port: Port, request: bytes, slid: int | None) -> bytes | None:
    """Answers a MAD that a driver hands over, if it can. `slid` is the sender's, or None for a local MAD.

    A TrapRepress has no response, and comes back unchanged.
    """
    mad = Mad.at(message_of(request))
    if is_for_firmware(mad) and (
        answer_in_place(port, mad, slid is None) or mad.method == Method.TRAP_REPRESS
    ):
        return mad.read(0, MAD_SIZE)
    return None


def change_port(port: Port, capabilities: int, reset_qkey_counter: bool) -> None:
    """Sets those parts of PortInfo that belong to the driver, and not to a subnet manager."""
    if reset_qkey_counter:
        port.counters.qkey_violations = 0
    if capabilities != port.capabilities:
        port.capabilities = capabilities
        port.node.firmware.capabilities_changed(port)
