"""Moves seeded random bytes by SEND, WRITE and READ, in both directions, and compares every byte.

Run it twice, as `verify.py a FOLDER` and `verify.py b FOLDER`. They exchange addresses through FOLDER.
It prints how many bytes it has verified, or exits with the first difference.
"""

import argparse
import ctypes
import os
import random
import struct
import sys
from pathlib import Path

import pyverbs.enums as e
from endpoint import EVERYTHING, MTU_CODES, Endpoint, collect, open_device, publish, wait_for
from pages import PAGE, libc, map_pages
from pyverbs.mr import MR

MARGIN = 64  # bytes on both sides of a message, which must stay as they were
WORD = 8
FILLER = b"\xa5"
FLAGGED_WRITES = 4
REGION = struct.Struct("QI")  # its address and R_Key


class Verifier:
    """Its memory is an outbox, an inbox, and one byte for the SENDs that keep the two sides in step."""

    def __init__(self, side, seed, largest, device):
        self.side, self.seed, self.box = side, seed, largest + 2 * MARGIN
        self.end = Endpoint(2 * self.box + 1, open_device(device))
        self.early = []
        self.verified = 0

    @property
    def peer(self):
        return "b" if self.side == "a" else "a"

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

    def complete(self, opcode, *arguments, **options):
        self.end.post(opcode, *arguments, **options)
        self.wait(for_receive=False)

    def keep_in_step(self):
        """It sends a byte that never changes, since the peer's atomics may be changing the outbox."""
        self.exchange(1, 2 * self.box, source=2 * self.box)

    def exchange(self, size, destination, source=0):
        self.end.receive(size, destination)
        self.complete(e.IBV_WR_SEND, size, source)
        if (got := self.wait(for_receive=True).byte_len) != size:
            sys.exit(f"received {got} bytes for {size}")

    def move(self, step, opcode, size):
        memory = self.end.memory
        memory[:size] = self.pattern(self.side, step, size)
        memory[self.box : self.box + size + 2 * MARGIN] = FILLER * (size + 2 * MARGIN)
        self.keep_in_step()
        if opcode == e.IBV_WR_SEND:
            self.exchange(size, self.box + MARGIN)
        elif opcode == e.IBV_WR_RDMA_WRITE:
            self.complete(opcode, size, 0, self.box + MARGIN)
        else:
            self.complete(opcode, size, self.box + MARGIN, 0)
        self.keep_in_step()
        expected = FILLER * MARGIN + self.pattern(self.peer, step, size) + FILLER * MARGIN
        if (found := memory[self.box : self.box + len(expected)]) != expected:
            first = next(at for at in range(len(expected)) if found[at] != expected[at])
            sys.exit(f"opcode {opcode}, {size} bytes: byte {first - MARGIN} differs")
        self.verified += size

    def poll_on_a_flag(self, step, size):
        """Trusts the peer's WRITE as soon as its last word is there. Odd steps send that word on its own."""
        memory, expected = self.end.memory, self.pattern(self.peer, step, size)
        memory[:size] = self.pattern(self.side, step, size)
        self.keep_in_step()
        first = size - WORD * (step % 2)
        self.end.post(e.IBV_WR_RDMA_WRITE, first, 0, self.box, flags=0)
        self.end.post(e.IBV_WR_RDMA_WRITE, size - first, first, self.box + first)
        flag = slice(self.box + size - WORD, self.box + size)
        wait_for(lambda: memory[flag] == expected[-WORD:] or os.sched_yield(), "no flag came", pause=0)
        if memory[self.box : self.box + size] != expected:
            sys.exit(f"{size} bytes before a flag: the data differs")
        self.wait(for_receive=False)
        self.verified += size

    def free_a_region(self, size):
        """The peer writes to a region whose memory is gone and reads it back. New memory is in its place."""
        memory, end, pages = self.end.memory, self.end, -(-size // PAGE)
        address = map_pages(pages)
        region = MR(end.pd, size, EVERYTHING, address=address)
        libc.munmap(address, size)
        assert map_pages(pages, at=address) == address
        memory[: REGION.size] = REGION.pack(address, region.rkey)
        self.exchange(REGION.size, self.box)
        theirs, rkey = REGION.unpack_from(memory, self.box)
        memory[:size] = self.pattern(self.side, "freed", size)
        for opcode, offset in ((e.IBV_WR_RDMA_WRITE, 0), (e.IBV_WR_RDMA_READ, self.box)):
            self.complete(opcode, size, offset, theirs - end.peer["address"], rkey=rkey)
        self.keep_in_step()
        if memory[self.box : self.box + size] != memory[:size]:
            sys.exit(f"{size} bytes of a region without memory: what was read back differs")
        if ctypes.string_at(address, size) != bytes(size):
            sys.exit(f"the new memory at {address:#x} differs from zeros")
        region.close()
        libc.munmap(address, size)
        self.verified += size

    def count_remotely(self):
        """Each side works on the first word of the other's outbox, and fetches into its own inbox."""
        memory, end = self.end.memory, self.end
        memory[:WORD] = (5).to_bytes(WORD, sys.byteorder)
        self.keep_in_step()
        destination = self.box + -self.box % WORD
        swap, add = e.IBV_WR_ATOMIC_CMP_AND_SWP, e.IBV_WR_ATOMIC_FETCH_AND_ADD
        for opcode, operands, before in (
            (add, (1 << 40,), 5),
            (swap, (5, 9), 5 + (1 << 40)),
            (swap, (5 + (1 << 40), 7), 5 + (1 << 40)),
        ):
            request = end.request(opcode, WORD, destination)
            request.set_wr_atomic(end.peer["rkey"], end.peer["address"], *operands)
            end.qp.post_send(request)
            self.wait(for_receive=False)
            if (fetched := int.from_bytes(memory[destination : destination + WORD], sys.byteorder)) != before:
                sys.exit(f"atomic {opcode} fetched {fetched:#x}, not {before:#x}")
        self.keep_in_step()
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
    parser.add_argument("--timeout", type=int, default=14, help="the QP's ACK timeout, as an exponent")
    parser.add_argument("--atomics", action="store_true", help="also check atomic operations")
    parser.add_argument("--flags", action="store_true", help="also poll on the last word of WRITEs")
    parser.add_argument("--frees", action="store_true", help="also unmap memory that is still registered")
    options = parser.parse_args()
    sizes = [1, *(n * options.mtu + step for n in (1, 2, 3) for step in (-1, 0, 1)), options.largest]
    verifier = Verifier(options.side, options.seed, max(sizes), options.device)
    mine, theirs = (options.folder / side for side in ("ab" if options.side == "a" else "ba"))
    verifier.end.connect_through_files(mine, theirs, mtu=options.mtu, timeout=options.timeout)
    opcodes = (e.IBV_WR_SEND, e.IBV_WR_RDMA_WRITE, e.IBV_WR_RDMA_READ)
    for step, move in enumerate([(opcode, size) for size in sizes for opcode in opcodes] * options.rounds):
        verifier.move(step, *move)
    for step in range(FLAGGED_WRITES * options.flags):
        verifier.poll_on_a_flag(step, max(sizes))
    if options.frees:
        verifier.free_a_region(max(sizes))
    if options.atomics:
        verifier.count_remotely()
    publish(f"{mine}.done", True)
    collect(f"{theirs}.done")  # the peer may still need our last ACK again
    print(f"verified {verifier.verified} bytes")


main()
