"""Netlink: the kind of socket through which programs ask Linux about devices and networks (netlink(7)).

A program sends a datagram with one or more requests, and reads the kernel's answers. A request either gets
one object, or dumps all objects of a kind. A socket speaks one protocol, and a node answers two of them:
rdma/ has the one for RDMA devices, and route/ the one for network interfaces and routes.

The shim gives a program one end of a socket pair in place of a netlink socket. connection.py serves the other
end, dispatch.py finds the function for each request, and messages.py has the format.
"""
