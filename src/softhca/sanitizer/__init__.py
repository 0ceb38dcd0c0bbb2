"""`--sanitize`: finds the mistakes of RDMA programs that hardware hides. docs/sanitizer.md lists them.

Most such mistakes are races with the adapter, which the adapter nearly always wins, because it does its work
within microseconds. So the sanitizer lets the program win. It holds work back until the program waits for it
(holding.py), and watches what the program does meanwhile.

The shim says what the program does, and where in its code, in notes (notes.py). sessions.py receives them.
sends.py checks each send, peers.py compares the two ends of a connection, and memory.py follows registered
memory. log.py turns what they report into findings, for which stacks.py names the places in the program.
"""
