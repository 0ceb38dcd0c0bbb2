"""Commands on the objects of the extended reliable connection (XRC). verbs/xrc.py explains them."""

import os
from contextlib import ExitStack
from errno import EBADF

from softhca.host.protocol import StepKind
from softhca.host.uverbs import abi
from softhca.host.uverbs.qp import add_qp, xrc_of
from softhca.host.uverbs.queues import add_srq
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs import QpType
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.errors import VerbError, invalid, unsupported


def open_program_file(call: UverbsCall, descriptor: int) -> int:
    """Opens the file behind one of the program's descriptors, for neither reading nor writing."""
    try:
        return os.open(f"/proc/{call.caller.process.pid}/fd/{descriptor}", os.O_PATH | os.O_CLOEXEC)
    except FileNotFoundError:
        raise VerbError(EBADF, f"descriptor {descriptor} is not open") from None


@command(UverbsOpcode.OPEN_XRCD, abi.OpenXrcd, abi.Handle)
def open_xrcd(call: UverbsCall, request: abi.OpenXrcd, response: abi.Handle) -> None:
    """The file stays open with the domain. If it did not, a new file could get its inode and its domain."""
    xrc, inode = xrc_of(call), None
    with ExitStack() as cleanup:
        if request.descriptor != abi.NO_FILE:
            file = open_program_file(call, request.descriptor)
            cleanup.callback(os.close, file)
            status = os.fstat(file)
            inode = status.st_dev, status.st_ino
        may_create, is_exclusive = bool(request.flags & os.O_CREAT), bool(request.flags & os.O_EXCL)
        opened = xrc.open_domain(inode, may_create, is_exclusive, call.user)
        opened.on_close = cleanup.pop_all().close
    response.handle = call.resources.xrcds.add(opened).handle


@command(UverbsOpcode.CLOSE_XRCD, abi.Handle)
def close_xrcd(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.xrcds.destroy(request.handle)


@command(UverbsOpcode.CREATE_XSRQ, abi.CreateXsrq, abi.SrqResponse)
def create_srq_ex(call: UverbsCall, request: abi.CreateXsrq, response: abi.SrqResponse) -> None:
    resources = call.resources
    pd, sizes = resources.pds[request.pd], (request.max_wr, request.max_sge)
    if request.srq_type == abi.SrqType.BASIC:
        srq = call.device.create_srq(pd, *sizes, call.user)
    elif request.srq_type == abi.SrqType.XRC:
        xrc, cq = xrc_of(call), resources.cqs.entry(request.cq)
        srq = xrc.create_srq(resources.xrcds[request.xrcd], pd, cq.resource, *sizes, call.user)
        response.srqn = srq.number
        if call.device.user_interface.has_extended_queues:  # This CQ may never get a QP. See `create_qp`.
            call.caller.reply.add(StepKind.HOOK_EXTENDED_CQ, cq.user_handle)
    else:
        raise unsupported(f"SRQs of type {request.srq_type}, such as those for tag matching")
    add_srq(call, srq, request.user_handle, response)


@command(UverbsOpcode.OPEN_QP, abi.OpenQp, abi.CreateQpResponse)
def open_qp(call: UverbsCall, request: abi.OpenQp, response: abi.CreateQpResponse) -> None:
    xrc = xrc_of(call)
    if request.qp_type != QpType.XRC_TGT:
        raise invalid(f"qp_type is {request.qp_type}, and only an IBV_QPT_XRC_RECV can be opened")
    add_qp(
        call, xrc.open_target(call.resources.xrcds[request.xrcd], request.qpn), request.user_handle, response
    )
