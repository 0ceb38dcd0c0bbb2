"""A program's memory: reaching it, checking it for a registration, and imitating the effect of pinning.

A real adapter reads and writes memory by direct memory access (DMA), at physical addresses. So when a program
registers a memory region, Linux pins its pages: they stay where they are until the region is deregistered. If
the program unmaps that memory and maps something else at the same address, the adapter still reaches the old
pages, and never the new ones.

The daemon has no privileges. It can reach a program's memory only by virtual address, and cannot pin
anything. It gets the same effect in this way:

1. Each region has a `Pin` (pins.py), which knows the present address of each run of its pages, an `Extent`.
2. The shim intercepts libc's memory calls, and looks the range up in a shared table of pinned ranges
   (table.py). For most calls it finds nothing, and does not involve the daemon.
3. Otherwise it asks the tracker (tracker.py) which pages the call would take away. It moves those to an
   unused address with `mremap`, and only then makes the program's call. They are "kept" at that address.
4. When no region uses the kept pages any more, the shim unmaps them.

A raw system call, which bypasses libc, is reported only afterwards (userfaults.py). The pages that it
unmapped are "lost": a write to them is discarded, and a read fails. docs/memory.md states the resulting
behaviour.
"""
