"""RDMA netlink: the protocol through which Linux describes its RDMA devices, which it calls nldev.

libibverbs and librdmacm use it to list the devices and to find their device files. The `rdma` tool uses it to
show devices, their ports, the objects that programs have created on them, and their counters. A request
names a device by its index, a number that is never given to another device of the node. Requests and answers
consist of attributes alone.
"""
