"""Finds the work that is still outstanding on memory which a program gives up."""

from softhca.sanitizer.memory import Release
from softhca.sanitizer.peers import End
from softhca.sanitizer.send_checks import SendChecks
from softhca.sanitizer.stacks import Stack
from softhca.transport.work import Sge


def check_sends(checks: SendChecks, release: Release) -> None:
    for wqe, send in checks.unfinished.items():
        own = (sge for sge in wqe.sges if sge.lkey == release.region.key)
        sge = next((sge for sge in own if release.covers(sge.address, sge.length)), None)
        if sge is not None and not send.is_reported:
            send.is_reported = True
            report_release(checks.end, release, checks.name(wqe), sge, send.stack)


def check_receives(end: End) -> None:
    """A posted receive does no harm in a QP that no message can reach, so call this only if one can."""
    queues = end.qp.queues
    reported: set[Release] = set()
    for receive in queues.receive.peek_all():
        for sge in receive.sges:
            release, posted = end.keys.released.pop((sge.lkey, sge.address), (None, ()))
            if release is not None and release not in reported:
                reported.add(release)
                report_release(
                    end, release, queues.receive_cq.name_request("a receive", receive.wr_id), sge, posted
                )


def report_release(end: End, release: Release, request: str, sge: Sge, posted: Stack) -> None:
    region, verb = release.region, release.verb
    region.is_reported = True
    message = f"the buffer of {request}, at {sge.address:#x} in {region}, was {verb} before its completion"
    end.report(
        release.kind, message, (verb, release.stack), ("posted", posted), ("registered", region.registered)
    )
