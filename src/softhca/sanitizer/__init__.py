"""`--sanitize`: finds the mistakes of RDMA programs that hardware hides. docs/sanitizer.md lists them.

Most such mistakes are races with the adapter, which the adapter nearly always wins, because it does its work
within microseconds. So the sanitizer lets the program win. It holds work back until the program waits for it
(holding.py), and watches what the program does meanwhile.

The shim says what the program does, and where in its code, in notes (notes.py). sessions.py receives them.
devices.py and qps.py watch each open device and each queue pair, and these files have the checks:

- send_checks.py: changed buffers, peers that are not ready, and the limits of the send queue
- peers.py: two ends that disagree
- memory.py and outstanding.py: stale registrations, and memory that is given up too soon

log.py turns what they report into findings, for which stacks.py names the places in the program.
"""
