"""Uses the stock libibumad as a server and a client of one vendor class on one port, and checks each step."""

import errno
import os
import random
import struct
from ctypes import CDLL, byref, c_int, c_long, create_string_buffer
from pathlib import Path

CLASS, OUI, GET, RESPONSE = 0x35, b"\x02\x00\x01", 0x01, 0x81
HEADER, DATA = 64, 40
QKEY = 0x80010000
umad = CDLL("libibumad.so.3")
LID = int(next(Path("/sys/class/infiniband").glob("*/ports/1/lid")).read_text(), 16)


def register(port, *methods):
    return umad.umad_register_oui(port, CLASS, 1, OUI, (c_long * 2)(sum(1 << m for m in methods)))


def message(method, transaction, data):
    return struct.pack(">4B4xQ8x4B8xx3s", 1, CLASS, 1, method, transaction, 1, 1, bool(data), 0, OUI) + data


def send(port, agent, mad, lid=LID, timeout=0, retries=0):
    packet = create_string_buffer(bytes(HEADER) + mad)
    umad.umad_set_addr(packet, lid, 1, 0, c_int(QKEY))
    assert umad.umad_send(port, agent, packet, len(mad), timeout, retries) == 0


def receive(port, room=256, timeout=20000):
    packet, length = create_string_buffer(HEADER + room), c_int(room)
    result = umad.umad_recv(port, packet, byref(length), timeout)
    return result, umad.umad_status(packet), length.value, packet.raw[HEADER : HEADER + length.value]


def transaction_of(mad):
    return int.from_bytes(mad[8:16])


serving, asking = umad.umad_open_port(None, 1), umad.umad_open_port(None, 1)
server, client = register(serving, GET), register(asking)
assert min(server, client) >= 0
assert register(asking, GET) < 0, "a method has one server"

# Messages far larger than a socket's buffer, in both directions
question, answer = random.Random(1).randbytes(700_001), random.Random(2).randbytes(216 * 64)
send(asking, client, message(GET, 7, question), timeout=20000)
assert receive(serving)[::2] == (-errno.ENOSPC, DATA + len(question))
agent, status, _, mad = receive(serving, DATA + len(question))
assert (agent, status, mad[DATA:], transaction_of(mad) & 0xFFFFFFFF) == (server, 0, question, 7)
send(serving, server, message(RESPONSE, transaction_of(mad), answer))
agent, status, _, mad = receive(asking, 1 << 16)
assert (agent, status, mad[DATA:]) == (client, 0, answer)

# Retries, the timeout, and a response that comes too late
send(asking, client, message(GET, 8, b""), timeout=20, retries=2)
agent, status, _, mad = receive(asking)
assert (agent, status, transaction_of(mad) & 0xFFFFFFFF) == (client, errno.ETIMEDOUT, 8)
# MADs arrive in order. A later transaction shows that no fourth try came, and that the response was lost.
send(asking, client, message(GET, 11, b""), timeout=20000)
requests = [receive(serving) for _ in range(4)]
assert [agent for agent, *_ in requests] == [server] * 4
transactions = [transaction_of(request) for *_, request in requests]
assert [transaction & 0xFFFFFFFF for transaction in transactions] == [8, 8, 8, 11]
for transaction in transactions[-2:]:
    send(serving, server, message(RESPONSE, transaction, b""))
agent, status, _, mad = receive(asking)
assert (agent, status, transaction_of(mad) & 0xFFFFFFFF) == (client, 0, 11)

# A MAD for an unknown agent comes back with an error, and a request that nobody serves is refused
send(asking, 9, message(GET, 9, b""))
assert receive(asking)[1] == errno.EINVAL
umad.umad_close_port(serving)
send(asking, client, message(GET, 10, b""), timeout=20000)
assert receive(asking)[3][3:6] == bytes([RESPONSE, 0, 0x0C])

mask = next(Path("/sys/class/infiniband").glob("*/ports/1/cap_mask"))
issm = os.open("/dev/infiniband/issm0", os.O_RDONLY)
assert int(mask.read_text(), 16) & 2
try:
    os.open("/dev/infiniband/issm0", os.O_RDONLY | os.O_NONBLOCK)
except BlockingIOError:
    os.close(issm)
    assert not int(mask.read_text(), 16) & 2
    print("done")
