"""The mthca driver, which turns verbs into commands for an InfiniHost.

It reaches its card only through registers and DMA (direct memory access), as the driver of that name in Linux
does. A driver takes part only in the slow path: it starts the card (hardware.py), allocates entries in the
card's tables (tables.py), and hands each new queue or memory region to the card with a command (hcr.py). A
program then posts and polls by itself, through rdma-core's mthca provider. For kernel users, which are code
inside the daemon, the driver does the provider's part too (work_queues.py, wqes.py and cq.py).

The package infinihost/ describes the card, and its formats/ has all that the two sides share.
"""
