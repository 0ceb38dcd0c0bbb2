"""A rig's wire that loses, duplicates and reorders packets, and the requests that tests send over it."""

import random
from itertools import pairwise

from hypothesis import strategies as st

from softhca.scheduler import MICROSECOND, Timer
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.packet import decode, encode

CONSUMES_RECEIVE = (Op.SEND, Op.SEND_WITH_IMM, Op.RDMA_WRITE_WITH_IMM)
OPCODES = [*CONSUMES_RECEIVE, Op.RDMA_WRITE, Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD]

psns = st.one_of(st.integers(0xFFFFFF - 60, 0xFFFFFF), st.integers(0, 0xFFFFFF))
rates = st.sampled_from([0, 0.02, 0.1])
seeds = st.integers(0, 1 << 32)


def split(burst, chance):
    cuts = [0, *(cut for cut in range(1, burst.count) if chance.random() < 0.3), burst.count]
    return [burst.slice(start, stop) for start, stop in pairwise(cuts)]


def spoil(rig, seed, loss=0.0, duplication=0.0, reordering=0.0):
    chance = random.Random(seed)

    def tamper(burst, destination):
        for part in split(burst, chance):
            piece = decode(encode(part)) if part.count == 1 else part
            copies = 0 if chance.random() < loss else 1 + (chance.random() < duplication)
            for _ in range(copies):
                if chance.random() < reordering:
                    late = Timer(rig.scheduler, lambda piece=piece: destination.arrive(piece))
                    late.start(chance.choice([1, 100, 10_000]) * MICROSECOND)
                else:
                    destination.arrive(piece)

    rig.wire.tamper = tamper
