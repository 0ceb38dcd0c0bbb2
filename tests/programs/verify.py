"""Moves seeded random bytes by SEND, WRITE and READ, in both directions, and compares every byte.

Run it twice, as `verify.py a FOLDER` and `verify.py b FOLDER`. The two meet through files in FOLDER.
It prints how many bytes it has verified, or exits with the first difference.
"""

import argparse
import random
import sys
from pathlib import Path

import pyverbs.enums as e
from endpoint import MTU_CODES, Endpoint, collect, open_device, publish

MARGIN = 64  # bytes on both sides of a message, which must stay as they were
WORD = 8
FILLER = b"\xa5"


class Verifier:
    """Its memory is an outbox, an inbox, and one byte for the SENDs that keep the two sides in step."""

    def __init__(self, side, seed, largest, device):
        self.side, self.seed, self.box = side, seed, largest + 2 * MARGIN
        self.end = Endpoint(2 * self.box + 1, open_device(device))
        self.early = []
        self.verified = 0

    def pattern(self, side, step, size):
        return random.Random(f"{self.seed} {side} {step}").randbytes(size)

    def wait(self, for_receive):
        while not (
            matching := [done for done in self.early if bool(done.opcode & e.IBV_WC_RECV) == for_receive]
        ):
            self.early.append(self.end.completion())
            if self.early[-1].status != e.IBV_WC_SUCCESS:
                sys.exit(f"completion with status {self.early[-1].status}")
        self.early.remove(matching[0])
        return matching[0]

    def complete(self, opcode, *arguments):
        self.end.post(opcode, *arguments)
        self.wait(for_receive=False)

    def exchange(self, size, landing):
        self.end.receive(size, landing)
        self.complete(e.IBV_WR_SEND, size)
        if (got := self.wait(for_receive=True).byte_len) != size:
            sys.exit(f"received {got} bytes for {size}")

    def move(self, step, opcode, size):
        memory = self.end.memory
        memory[:size] = self.pattern(self.side, step, size)
        memory[self.box : self.box + size + 2 * MARGIN] = FILLER * (size + 2 * MARGIN)
        self.exchange(1, 2 * self.box)
        if opcode == e.IBV_WR_SEND:
            self.exchange(size, self.box + MARGIN)
        elif opcode == e.IBV_WR_RDMA_WRITE:
            self.complete(opcode, size, 0, self.box + MARGIN)
        else:
            self.complete(opcode, size, self.box + MARGIN, 0)
        self.exchange(1, 2 * self.box)
        expected = (
            FILLER * MARGIN + self.pattern("b" if self.side == "a" else "a", step, size) + FILLER * MARGIN
        )
        if (found := memory[self.box : self.box + len(expected)]) != expected:
            first = next(at for at in range(len(expected)) if found[at] != expected[at])
            sys.exit(f"opcode {opcode}, {size} bytes: byte {first - MARGIN} differs")
        self.verified += size

    def count_remotely(self):
        """Each side works on the first word of the other's outbox, and fetches into its own inbox."""
        memory, end = self.end.memory, self.end
        memory[:WORD] = (5).to_bytes(WORD, sys.byteorder)
        self.exchange(1, 2 * self.box)
        landing = self.box + -self.box % WORD
        swap, add = e.IBV_WR_ATOMIC_CMP_AND_SWP, e.IBV_WR_ATOMIC_FETCH_AND_ADD
        for opcode, operands, before in (
            (add, (1 << 40,), 5),
            (swap, (5, 9), 5 + (1 << 40)),
            (swap, (5 + (1 << 40), 7), 5 + (1 << 40)),
        ):
            request = end.request(opcode, WORD, landing)
            request.set_wr_atomic(end.peer["rkey"], end.peer["address"], *operands)
            end.qp.post_send(request)
            self.wait(for_receive=False)
            if (fetched := int.from_bytes(memory[landing : landing + WORD], sys.byteorder)) != before:
                sys.exit(f"atomic {opcode} fetched {fetched:#x}, not {before:#x}")
        self.exchange(1, 2 * self.box)
        if (left := int.from_bytes(memory[:WORD], sys.byteorder)) != 7:
            sys.exit(f"the peer's atomics left {left:#x}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices="ab")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--mtu", type=int, choices=MTU_CODES, default=1024)
    parser.add_argument("--largest", type=int, default=(1 << 20) + 1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=14, help="the QP's, as an exponent")
    parser.add_argument("--atomics", action="store_true", help="check these too")
    options = parser.parse_args()
    sizes = [1, *(n * options.mtu + step for n in (1, 2, 3) for step in (-1, 0, 1)), options.largest]
    verifier = Verifier(options.side, options.seed, max(sizes), options.device)
    mine, theirs = (options.folder / side for side in ("ab" if options.side == "a" else "ba"))
    verifier.end.meet(mine, theirs, mtu=options.mtu, timeout=options.timeout)
    opcodes = (e.IBV_WR_SEND, e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ)
    for step, move in enumerate([(opcode, size) for size in sizes for opcode in opcodes] * options.rounds):
        verifier.move(step, *move)
    if options.atomics:
        verifier.count_remotely()
    publish(f"{mine}.done", True)
    collect(f"{theirs}.done")  # the peer may still need our last ACK again
    print(f"verified {verifier.verified} bytes")


main()
