"""An RC endpoint on the stock libibverbs, through rdma-core's own pyverbs. Peers find each other by files."""

import ctypes
import json
import mmap
import os
import time
from pathlib import Path

import pyverbs.enums as e
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

PATIENCE = 60
MAX_GIDS = 8
RING_GEOMETRY = 8  # a ring's first bytes hold its sizes, which the provider itself needs to find its entries
REMOTE = e.IBV_ACCESS_REMOTE_READ | e.IBV_ACCESS_REMOTE_WRITE | e.IBV_ACCESS_REMOTE_ATOMIC
EVERYTHING = e.IBV_ACCESS_LOCAL_WRITE | REMOTE
MTU_CODES = {
    256: e.IBV_MTU_256,
    512: e.IBV_MTU_512,
    1024: e.IBV_MTU_1024,
    2048: e.IBV_MTU_2048,
    4096: e.IBV_MTU_4096,
}


def wait_for(probe, what, pause=0.005):
    deadline = time.monotonic() + PATIENCE
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        if pause:
            time.sleep(pause)
    return result


def publish(path, value):
    draft = Path(f"{path}.draft")
    draft.write_text(json.dumps(value))
    draft.rename(path)


def collect(path):
    wait_for(lambda: os.path.exists(path), f"nobody wrote {path}")
    return json.loads(Path(path).read_text())


def errno_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except PyverbsRDMAError as error:
        return error.error_code
    return 0


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def shared_queues():
    """The address and size of each mapping that this process shares with a device, less its first bytes."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "softhca-device" in line and "w" in line.split()[1]:
            low, high = (int(limit, 16) for limit in line.split()[0].split("-"))
            yield low + RING_GEOMETRY, high - low - RING_GEOMETRY


def open_device(name=None):
    return Context(name=name or get_device_list()[0].name.decode())


def ipv4_gid_index(context):
    """The table ends with the IPv4 address for RoCE v2, on every adapter."""
    return max(entry.gid_index for entry in context.query_gid_table(MAX_GIDS))


class Endpoint:
    def __init__(self, size=4096, context=None, channel=None, depth=16, address=None):
        self.context = context or open_device()
        self.pd = PD(self.context)
        self.memory = None if address else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = address or address_of(self.memory)
        self.mr = MR(self.pd, size, EVERYTHING, address=self.address)
        self.cq = CQ(self.context, 2 * depth, None, channel)
        capacity = QPCap(max_send_wr=depth, max_recv_wr=depth, max_inline_data=64)
        self.qp = QP(self.pd, QPInitAttr(e.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=capacity, sq_sig_all=0))
        self.peer = None

    def connection_info(self):
        """What a peer must know to connect to this endpoint, and to reach its memory."""
        port = self.context.query_port(1)
        mtu = next(size for size, code in MTU_CODES.items() if code == port.active_mtu)
        return {
            "lid": port.lid,
            "gid": self.context.query_gid(1, ipv4_gid_index(self.context)).gid
            if port.link_layer == e.IBV_LINK_LAYER_ETHERNET
            else None,
            "qpn": self.qp.qp_num,
            "rkey": self.mr.rkey,
            "address": self.address,
            "mtu": mtu,
        }

    def connect(self, peer, mtu=1024, timeout=14):
        self.peer = peer
        attributes = QPAttr(path_mtu=MTU_CODES[mtu])
        attributes.ah_attr = AHAttr(dlid=peer["lid"], port_num=1)
        if peer.get("gid"):
            route = GlobalRoute(GID(peer["gid"]), sgid_index=ipv4_gid_index(self.context), hop_limit=64)
            attributes.ah_attr = AHAttr(port_num=1, is_global=1, gr=route)
        attributes.dest_qp_num, attributes.qp_access_flags = peer["qpn"], REMOTE
        attributes.rq_psn = attributes.sq_psn = 0xFFFF00
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 4
        attributes.min_rnr_timer, attributes.timeout = 12, timeout
        attributes.retry_cnt = attributes.rnr_retry = 7
        self.qp.to_rts(attributes)

    def connect_through_files(self, mine, theirs, **options):
        """Exchanges connection_info through two files, connects, and waits until the peer has too."""
        publish(mine, self.connection_info())
        self.connect(collect(theirs), **options)
        publish(f"{mine}.ready", True)
        collect(f"{theirs}.ready")

    def sge(self, length, offset=0):
        return [SGE(self.address + offset, length, self.mr.lkey)]

    def receive(self, length, offset=0, wr_id=0):
        self.qp.post_recv(RecvWR(wr_id, 1, self.sge(length, offset)))

    def request(
        self, opcode, length, offset=0, to=0, sges=None, rkey=None, flags=e.IBV_SEND_SIGNALED, wr_id=0
    ):
        sges = self.sge(length, offset) if sges is None else sges
        request = SendWR(wr_id=wr_id, opcode=opcode, num_sge=len(sges), sg=sges, send_flags=flags)
        request.set_wr_rdma(self.peer["rkey"] if rkey is None else rkey, self.peer["address"] + to)
        return request

    def post(self, *arguments, **options):
        self.qp.post_send(self.request(*arguments, **options))

    def completion(self):
        return wait_for(lambda: self.cq.poll(1)[1], "no completion came", pause=0)[0]

    def do(self, *arguments, **options):
        """Posts one request and returns its status."""
        self.post(*arguments, **options)
        return self.completion().status


def loopback(**options):
    one, other = Endpoint(**options), Endpoint(**options)
    one.connect(other.connection_info())
    other.connect(one.connection_info())
    return one, other
