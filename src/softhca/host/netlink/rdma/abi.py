"""The numbers of RDMA netlink. The names are those of <rdma/rdma_netlink.h>, without their prefixes."""

from enum import IntEnum

from softhca.host.netlink.messages import BytesAttribute, NumberAttribute, TextAttribute

NLDEV = 5 << 10  # The upper bits of a message's kind name a part of Linux's RDMA stack.


class NldevCommand(IntEnum):
    GET = NLDEV + 1
    SET = NLDEV + 2
    NEWLINK = NLDEV + 3
    DELLINK = NLDEV + 4
    PORT_GET = NLDEV + 5
    SYS_GET = NLDEV + 6
    SYS_SET = NLDEV + 7
    RES_GET = NLDEV + 9
    RES_QP_GET = NLDEV + 10
    RES_CM_ID_GET = NLDEV + 11
    RES_CQ_GET = NLDEV + 12
    RES_MR_GET = NLDEV + 13
    RES_PD_GET = NLDEV + 14
    GET_CHARDEV = NLDEV + 15
    STAT_SET = NLDEV + 16
    STAT_GET = NLDEV + 17
    STAT_DEL = NLDEV + 18
    RES_QP_GET_RAW = NLDEV + 19
    RES_CQ_GET_RAW = NLDEV + 20
    RES_MR_GET_RAW = NLDEV + 21
    RES_CTX_GET = NLDEV + 22
    RES_SRQ_GET = NLDEV + 23
    STAT_GET_STATUS = NLDEV + 24
    RES_SRQ_GET_RAW = NLDEV + 25
    NEWDEV = NLDEV + 26
    DELDEV = NLDEV + 27


# Devices and ports
DEV_INDEX = NumberAttribute(1, bits=32)
DEV_NAME = TextAttribute(2)
PORT_INDEX = NumberAttribute(3, bits=32)
CAP_FLAGS = NumberAttribute(4, bits=64)
FW_VERSION = TextAttribute(5)
NODE_GUID = NumberAttribute(6, bits=64)
SYS_IMAGE_GUID = NumberAttribute(7, bits=64)
SUBNET_PREFIX = NumberAttribute(8, bits=64)
LID = NumberAttribute(9, bits=32)
SM_LID = NumberAttribute(10, bits=32)
LMC = NumberAttribute(11, bits=8)
PORT_STATE = NumberAttribute(12, bits=8)
PORT_PHYS_STATE = NumberAttribute(13, bits=8)
DEV_NODE_TYPE = NumberAttribute(14, bits=8)
NDEV_INDEX = NumberAttribute(50, bits=32)
NDEV_NAME = TextAttribute(51)
DEV_PROTOCOL = TextAttribute(67)
DEV_DIM = NumberAttribute(84, bits=8)  # Whether Linux adapts the rate of a device's interrupts to its load.

# Device files
CHARDEV_TYPE = TextAttribute(69)
CHARDEV_NAME = TextAttribute(70)
CHARDEV_ABI = NumberAttribute(71, bits=64)
CHARDEV = NumberAttribute(72, bits=64)
UVERBS_DRIVER_ID = NumberAttribute(73, bits=32)

# The settings of the whole node
NETNS_MODE = NumberAttribute(66, bits=8)
COPY_ON_FORK = NumberAttribute(93, bits=8)
PRIVILEGED_QKEY_MODE = NumberAttribute(96, bits=8)
MONITOR_MODE = NumberAttribute(103, bits=8)

# Resources. Each kind has a table, in which each object has an entry.
RES_SUMMARY = BytesAttribute(15)
RES_SUMMARY_ENTRY = BytesAttribute(16)
RES_SUMMARY_ENTRY_NAME = TextAttribute(17)
RES_SUMMARY_ENTRY_CURR = NumberAttribute(18, bits=64)
RES_QP = BytesAttribute(19)
RES_QP_ENTRY = BytesAttribute(20)
RES_LQPN = NumberAttribute(21, bits=32)
RES_RQPN = NumberAttribute(22, bits=32)
RES_RQ_PSN = NumberAttribute(23, bits=32)
RES_SQ_PSN = NumberAttribute(24, bits=32)
RES_PATH_MIG_STATE = NumberAttribute(25, bits=8)
RES_TYPE = NumberAttribute(26, bits=8)
RES_STATE = NumberAttribute(27, bits=8)
RES_PID = NumberAttribute(28, bits=32)
RES_KERN_NAME = TextAttribute(29)
RES_CM_ID = BytesAttribute(30)
RES_CM_ID_ENTRY = BytesAttribute(31)
RES_PS = NumberAttribute(32, bits=32)
RES_SRC_ADDR = BytesAttribute(33)
RES_DST_ADDR = BytesAttribute(34)
RES_CQ = BytesAttribute(35)
RES_CQ_ENTRY = BytesAttribute(36)
RES_CQE = NumberAttribute(37, bits=32)
RES_USECNT = NumberAttribute(38, bits=64)
RES_POLL_CTX = NumberAttribute(39, bits=8)
RES_MR = BytesAttribute(40)
RES_MR_ENTRY = BytesAttribute(41)
RES_MRLEN = NumberAttribute(45, bits=64)
RES_PD = BytesAttribute(46)
RES_PD_ENTRY = BytesAttribute(47)
RES_PDN = NumberAttribute(60, bits=32)
RES_CQN = NumberAttribute(61, bits=32)
RES_MRN = NumberAttribute(62, bits=32)
RES_CM_IDN = NumberAttribute(63, bits=32)
RES_CTXN = NumberAttribute(64, bits=32)
RES_CTX = BytesAttribute(86)
RES_CTX_ENTRY = BytesAttribute(87)
RES_SRQ = BytesAttribute(88)
RES_SRQ_ENTRY = BytesAttribute(89)
RES_SRQN = NumberAttribute(90, bits=32)
MIN_RANGE = NumberAttribute(91, bits=32)
MAX_RANGE = NumberAttribute(92, bits=32)

# Counters
STAT_MODE = NumberAttribute(74, bits=32)
STAT_RES = NumberAttribute(75, bits=32)
STAT_COUNTER_ID = NumberAttribute(79, bits=32)
STAT_HWCOUNTERS = BytesAttribute(80)
STAT_HWCOUNTER_ENTRY = BytesAttribute(81)
STAT_HWCOUNTER_ENTRY_NAME = TextAttribute(82)
STAT_HWCOUNTER_ENTRY_VALUE = NumberAttribute(83, bits=64)
STAT_HWCOUNTER_INDEX = NumberAttribute(94, bits=32)
