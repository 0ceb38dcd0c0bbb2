"""A node as a host on an IP network: its name, its addresses and its network interfaces.

    address_book.py  the addresses of all nodes of a fabric, in a table that the shim reads too
    interfaces.py    the network interfaces of one node, and the choice of one for a destination
    machine.py       the real machine's interfaces, for `--listen`
    files.py         the files in which programs and the shim find the node's name and its interfaces

No TCP or UDP packet passes through here, or over the fabric. The shim gives each socket a real loopback
address from the table, and the machine's own kernel carries the traffic (see shim/sockets.c).
"""
