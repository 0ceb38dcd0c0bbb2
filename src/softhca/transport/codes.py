"""The enumerations of the verbs interface, with the values that libibverbs uses."""

from enum import IntEnum, IntFlag


class QpType(IntEnum):
    """services.py explains them. Programs create DC's two as type 0xFF, and these are Linux's numbers."""

    RC = 2
    UC = 3
    UD = 4
    XRC_INI = 9
    XRC_TGT = 10
    DCI = 0x1001
    DCT = 0x1002


class QpState(IntEnum):
    """states.py explains them."""

    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class MigrationState(IntEnum):
    """A program asks for REARM. The QP becomes ARMED, and can migrate, once its peer has asked for it too."""

    MIGRATED = 0
    REARM = 1
    ARMED = 2


class Access(IntFlag):
    LOCAL_READ = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    MW_BIND = 16
    ZERO_BASED = 32
    RELAXED_ORDERING = 1 << 20


class WorkOpcode(IntEnum):
    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6
    LOCAL_INV = 7
    BIND_MW = 8
    SEND_WITH_INV = 9
    ATOMIC_WRITE = 15
    # libibverbs has no numbers for the rest. Only a program that writes a ConnectX's WQEs can ask for them.
    NOP = 0x100
    MASKED_ATOMIC_CMP_AND_SWP = 0x101
    MASKED_ATOMIC_FETCH_AND_ADD = 0x102


class SendFlags(IntFlag):
    FENCE = 1
    SIGNALED = 2
    SOLICITED = 4
    INLINE = 8


class Status(IntEnum):
    """How a work request has ended. LOC is an error at this end, and REM one that the peer reports."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    REM_ABORT_ERR = 16


class CompletionOpcode(IntEnum):
    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    ATOMIC_WRITE = 9
    UNDEFINED = 127
    """No opcode of libibverbs. A failed completion shows it, since hardware gives such a completion none."""
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class CompletionFlags(IntFlag):
    GRH = 1
    WITH_IMM = 2
    WITH_INV = 8


class Event(IntEnum):
    """Asynchronous events, which tell a program of what belongs to no work request."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


def describe_access(access: int) -> str:
    return "|".join(str(flag.name) for flag in Access if flag & access) or "local read only"
