"""Route netlink: the protocol through which Linux describes its network interfaces (rtnetlink(7)).

It calls an interface a link, and also has each one's addresses, and the routes that say by which interface a
packet leaves. The `ip` tool uses it, and so do libraries that check whether an interface can reach a peer. A
message begins with a fixed structure, whose first byte is an address family, and goes on with attributes.
A node's interfaces have IPv4 addresses only, and cannot be changed.
"""
