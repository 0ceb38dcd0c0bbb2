"""The memfd behind an open verbs device. Both the program and the daemon map the queues from it."""

import os
from errno import ENOMEM
from mmap import PAGESIZE

from softhca.native import AddressSpace, Buffer, create_memfd, forbid_shrinking, map_file
from softhca.support.shortages import cause_of
from softhca.verbs.errors import VerbError
from softhca.verbs.user import SharedMemory

# A process may have only 65,530 mappings, so the daemon maps the file in chunks that hold many queues.
# Each chunk is as large as the file so far, within these bounds.
SMALLEST_CHUNK, LARGEST_CHUNK = 4 << 20, 1 << 30


class SharedFile:
    def __init__(self) -> None:
        self.memfd = create_memfd("softhca-device")
        # If the program could shrink the file, the daemon's next access to a queue would end it with SIGBUS.
        forbid_shrinking(self.memfd)
        self.chunk = Buffer(0)
        self.chunk_offset = 0
        self.chunk_used = 0

    def close(self) -> None:
        os.close(self.memfd)

    def share(self, size: int) -> SharedMemory:
        """Takes the next unused pages of the file, which grows if necessary."""
        size += -size % PAGESIZE
        if self.chunk_used + size > self.chunk.size:
            offset = self.chunk_offset + self.chunk.size
            length = max(size, SMALLEST_CHUNK, min(offset, LARGEST_CHUNK))
            try:
                os.ftruncate(self.memfd, max(offset + length, os.fstat(self.memfd).st_size))
                self.chunk = map_file(self.memfd, offset, length)
            except OSError as error:
                raise VerbError(
                    ENOMEM, f"no shared memory for a queue of {size} bytes: {cause_of(error)}"
                ) from None
            self.chunk_offset, self.chunk_used = offset, 0
        start = self.chunk_used
        self.chunk_used += size
        return SharedMemory(self.chunk.part(start, size), self.chunk_offset + start)

    def share_copy(self, space: AddressSpace, address: int, length: int) -> SharedMemory:
        """Like `share`, with the contents of the pages that hold a program's queue."""
        shared = self.share(length)
        if space.copy(shared.buffer, address, False) < shared.buffer.size:
            shared.buffer.discard()
            raise VerbError(space.error, f"the provider's queue at {address:#x} cannot be read")
        return shared
