"""The commands that a program can give a device (ib_user_verbs.h). Each is a bit of a command mask."""

from enum import IntEnum

EXTENDED = 0x80000000


class Opcode(IntEnum):
    GET_CONTEXT = 0
    QUERY_DEVICE = 1
    QUERY_PORT = 2
    ALLOC_PD = 3
    DEALLOC_PD = 4
    CREATE_AH = 5
    DESTROY_AH = 8
    REG_MR = 9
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
    QUERY_DEVICE_EX = EXTENDED | QUERY_DEVICE
    CREATE_CQ_EX = EXTENDED | CREATE_CQ
    CREATE_QP_EX = EXTENDED | CREATE_QP


def mask_without(*missing: Opcode) -> int:
    return sum(1 << opcode for opcode in Opcode if opcode < EXTENDED and opcode not in missing)
