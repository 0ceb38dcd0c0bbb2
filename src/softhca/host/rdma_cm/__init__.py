"""The RDMA connection manager (rdma_cm): connections by IP address and port, as with sockets.

A program uses librdmacm, which writes commands to /dev/infiniband/rdma_cm. The program's handle is an id,
which plays the part of a socket. Most commands return at once, and their result comes later, as an event.

InfiniBand does not route by IP address, so a client first turns the server's address into a path:

1. `rdma_resolve_addr` finds the global identifier (GID) of the port that has the address. On InfiniBand, the
   node asks with the address resolution protocol (ARP), in a multicast group that all nodes join. On RDMA
   over Converged Ethernet (RoCE), the GID is the IP address itself. The event is ADDR_RESOLVED.
2. `rdma_resolve_route` finds a path between the two GIDs. On InfiniBand, the subnet administrator answers
   with a path record, which holds the local identifiers (LIDs) that switches forward by, the service level,
   the largest packet size (MTU) and the rate. On RoCE, the node fills in the record itself. The event is
   ROUTE_RESOLVED.
3. `rdma_connect` has the communication manager (`softhca.host.ib_cm`) send a request along that path. The
   port number becomes the low 16 bits of the request's service ID, and the two IP addresses go into its
   private data. The server's node uses them to find the listener, which gets the event CONNECT_REQUEST with
   a new id. After `rdma_accept`, the client gets CONNECT_RESPONSE, and the server then gets ESTABLISHED.

rdma_cm never touches a program's queue pair (QP). librdmacm asks it for the attributes of each QP state, and
modifies the QP itself.

Calls go down this list. Results come back up through callbacks, and wait as events in an event channel.

    file.py           the device file: it checks a command, and copies the response to the program
    commands.py       a function for each command, whose layouts are in abi.py
    describe.py       puts an event into words, for `--trace=cm`
    stack.py          a node's rdma_cm: it creates and destroys ids, and takes requests from the fabric
    listen.py         finds the listener for a request, and sets up the new id
    handshake.py      connect, accept, reject and disconnect, and the events that the peer's messages cause
    multicast.py      joins and leaves multicast groups
    qp_attributes.py  the attributes for each state of an id's QP
    cm_id.py          an id, and its steps before it connects: bind, listen, resolve address and route
    channel.py        the event channel
    port_table.py     which ids are bound to each port number
    network.py        the node's IP addresses, and which interface has each
    interface.py      an adapter's port as an IP interface, for infiniband.py (with arp.py and ipoib_qp.py)
                      and for roce.py
    endpoints.py      an address with a port number

A node imports this package only when it first needs it.
"""
