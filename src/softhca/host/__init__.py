"""What Linux's kernel does for a node. It knows a device only through verbs/.

On real hardware, RDMA libraries find devices in /sys and talk to the kernel through the files in
/dev/infiniband. Here the shim, a library that is preloaded into each program, forwards those calls over
sockets to the daemon. A call goes this way:

1. connection.py receives it, in the format of protocol.py.
2. For a new socket, programs.py decides whether it stands for a process (process.py) or an open file.
3. open_device.py makes the call on the file, through the interface in device_file.py.
4. The file is one of uverbs/, umad/ or rdma_cm/. node.py has the table of a node's files.

Posting work needs no call: doorbells.py reads the announcements from shared memory. memory/ gives the adapter
access to a program's registered memory.

network/ has the node's name, addresses and interfaces. netlink/ answers the sockets over which programs ask
about those and about devices, and sockets.py makes them.
"""
