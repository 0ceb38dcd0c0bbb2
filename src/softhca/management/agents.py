"""The agents inside an adapter: what its firmware answers when its driver hands it a MAD."""

from softhca.fabric.port import Port
from softhca.management.sma import answer_smp
from softhca.wire.mad import SMP_CLASSES, Method, Smp


def answer_mad(port: Port, mad: bytes, slid: int | None) -> bytes | None:
    """Returns the response, if there is one. `slid` is the sender's, or None for a trusted local query."""
    smp = Smp.parse(mad)
    if smp.mad_class not in SMP_CLASSES or smp.method not in (Method.GET, Method.SET):
        return None
    answer_smp(port, smp)
    return bytes(smp)


def change_port(port: Port, capabilities: int, reset_qkey_counter: bool) -> None:
    """What a driver, rather than a manager, may set."""
    port.capabilities = capabilities
    if reset_qkey_counter:
        port.counters.qkey_violations = 0
