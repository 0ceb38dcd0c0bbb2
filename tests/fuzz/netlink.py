"""Target: the requests of both netlink protocols."""

from ipaddress import IPv4Address
from socket import AF_INET, AF_INET6

from netlink_client import NetlinkProgram, request

from fuzz.draw import Draw
from fuzz.management import listen
from fuzz.verbs import user_for
from softhca.host.netlink.connection import NETLINK_RDMA, NETLINK_ROUTE
from softhca.host.netlink.dispatch import DATAGRAM_SIZE
from softhca.host.netlink.messages import NLM_F_ACK, NLM_F_DUMP, split_messages
from softhca.host.netlink.rdma import abi as nldev
from softhca.host.netlink.route import abi as rtnetlink

HINTS = {"family": [AF_INET, AF_INET, 0, AF_INET6], "index": range(5)}
ADDRESSES = [
    IPv4Address(text).packed for text in ("127.0.0.1", "127.77.0.2", "198.18.0.1", "198.18.0.2", "224.0.0.1")
]


def some_of(draw, choices):
    """Each choice is an attribute, its sensible values, and how often in 8 it comes."""
    chosen = [attribute(draw.choice(values)) for attribute, values, often in choices if draw.below(8) < often]
    return [draw.mangle(one) for one in chosen]


def rdma_request(draw, numbers):
    named = (nldev.RES_PDN, nldev.RES_CQN, nldev.RES_MRN, nldev.RES_CTXN, nldev.RES_SRQN, nldev.RES_CM_IDN)
    choices = [
        (nldev.DEV_INDEX, [0, 0, 0, 0, 1, -1], 7),
        (nldev.PORT_INDEX, [1, 1, 1, 2, 0, 3, -1], 4),
        (nldev.CHARDEV_TYPE, ["uverbs", "umad", "issm", "rdma_cm", ""], 6),
        (nldev.STAT_RES, [nldev.RES_QP.number, nldev.RES_MR.number, 0], 4),
        (nldev.STAT_MODE, [0, 1], 4),
        (nldev.STAT_COUNTER_ID, [0], 1),
        *((attribute, numbers, 6) for attribute in (nldev.RES_LQPN, *named)),
    ]
    return draw.choice(nldev.NldevCommand), some_of(draw, choices)


def route_request(draw, numbers):
    kind = draw.choice([rtnetlink.RTM_GETLINK, rtnetlink.RTM_GETROUTE, draw.below(rtnetlink.RTM_MAX + 4)])
    head = draw.layout(rtnetlink.RouteInfo if kind == rtnetlink.RTM_GETROUTE else rtnetlink.InterfaceInfo)
    choices = [
        (rtnetlink.RTA_DST, ADDRESSES, 7),
        (rtnetlink.RTA_SRC, ADDRESSES, 2),
        (rtnetlink.RTA_OIF, range(5), 2),
        (rtnetlink.IFLA_IFNAME, ["lo", "ib0", "ib7", ""], 6),
    ]
    return kind, [draw.mangle(head), *some_of(draw, choices)]


def netlink(data):
    with user_for(draw := Draw(data)) as user:
        lab, objects = user.lab, user.file
        listen(lab)
        draw.hints = HINTS
        held = [
            objects.context,
            *(table[min(table.entries)] for table in (objects.pds, objects.mrs, objects.cqs, objects.srqs)),
        ]
        numbers = [
            0,
            1,
            next(iter(objects.qps.entries.values())).resource.number,
            *(one.serial for one in held),
        ]
        with NetlinkProgram(lab, NETLINK_RDMA) as rdma, NetlinkProgram(lab, NETLINK_ROUTE) as route:
            while draw:
                program, make = draw.choice(
                    [(rdma, rdma_request), (rdma, rdma_request), (route, route_request)]
                )
                datagram = b""
                for _ in range(1 + draw.below(2)):
                    kind, parts = make(draw, numbers)
                    datagram += request(kind, *parts, flags=draw.choice([0, NLM_F_ACK, NLM_F_DUMP]))
                program.socket.send(draw.mangle(datagram))
                for answer in program.read_datagrams():
                    assert sum(header.length for header, _ in split_messages(answer)) == len(answer)
                    assert 0 < len(answer) <= DATAGRAM_SIZE
                assert program.connection.is_open
