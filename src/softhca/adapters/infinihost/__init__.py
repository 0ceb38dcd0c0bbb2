"""A model of the Mellanox InfiniHost III Ex, a real InfiniBand card. docs/infinihost.md is its manual.

A driver and its card talk in three ways:

- Commands, for all that is rare: starting the card, creating a queue, registering memory. The driver writes
  them into the command register (control.py), and the firmware executes them (firmware/).
- Queues in host memory, for all that is frequent. The card reads work queue elements (send_queue.py,
  receive_queues.py), and writes completions (cq.py) and events (events.py), by direct memory access (DMA).
- Doorbells, which are registers that tell the card of new entries in a queue (uar.py, doorbells.py).

The card has two modes, named for its chips. In Tavor mode it keeps its tables in memory of its own. In
mem-free mode, also called Arbel, it keeps them in host memory (icm.py). The model has no protocol logic: it
translates its queues for transport/, whose queue pair it calls the engine.
"""
