"""What the soft adapter and the ConnectX share.

A real driver turns each verb into commands for its card, as mthca/ does. These two adapters have no registers
and no firmware: each verb creates or changes an object of transport/ directly. They differ only in their
identity and in the formats of their queues.
"""
