"""The commands that a program can give a device (ib_user_verbs.h in Linux).

Each is a bit of a device's command mask. An extended command is a later form, with room for more fields, and
shares the bit of its classic form.
"""

from enum import IntEnum

EXTENDED = 0x80000000


class UverbsOpcode(IntEnum):
    GET_CONTEXT = 0
    QUERY_DEVICE = 1
    QUERY_PORT = 2
    ALLOC_PD = 3
    DEALLOC_PD = 4
    CREATE_AH = 5
    DESTROY_AH = 8
    REG_MR = 9
    REREG_MR = 11
    DEREG_MR = 13
    ALLOC_MW = 14
    DEALLOC_MW = 16
    CREATE_COMP_CHANNEL = 17
    CREATE_CQ = 18
    RESIZE_CQ = 19
    DESTROY_CQ = 20
    REQ_NOTIFY_CQ = 23
    CREATE_QP = 24
    QUERY_QP = 25
    MODIFY_QP = 26
    DESTROY_QP = 27
    POST_SEND = 28
    ATTACH_MCAST = 30
    DETACH_MCAST = 31
    CREATE_SRQ = 32
    MODIFY_SRQ = 33
    QUERY_SRQ = 34
    DESTROY_SRQ = 35
    OPEN_XRCD = 37
    CLOSE_XRCD = 38
    CREATE_XSRQ = 39
    OPEN_QP = 40
    QUERY_DEVICE_EX = EXTENDED | QUERY_DEVICE
    CREATE_CQ_EX = EXTENDED | CREATE_CQ
    CREATE_QP_EX = EXTENDED | CREATE_QP
    MODIFY_QP_EX = EXTENDED | MODIFY_QP
    MODIFY_CQ = EXTENDED | 57


def mask_without(*missing: UverbsOpcode) -> int:
    """The command mask of a device that supports all commands but these."""
    return sum(1 << bit for bit in {opcode & ~EXTENDED for opcode in UverbsOpcode} - set(missing))
