"""Queues that a provider library allocates itself, as mlx5 does: reaching them, and learning of their work.

To post work, such a provider writes a request into its queue, counts it in a doorbell record, and then stores
to a register in a user access region (UAR). A real adapter notices that store. Here a UAR is ordinary memory,
and queues share its registers, so the daemon compares the records with their last values instead (words.py).

It does so at every step while the program is active. Before it sleeps, it arranges to be woken (source.py):

1. Where Linux allows it, the daemon write-protects the UARs, and the next store reports itself (traps.py).
2. Otherwise the shim wakes it after each verb that posts (shim/records.c).
3. For programs that post without verbs, a timer then runs too, less often the longer they are quiet.

memory.py decides whether the daemon shares a queue's pages or copies them. registers.py spares it most copies
of records that have not changed.
"""
