"""The communication manager (CM): how two queue pairs (QPs) become a connection (IBA chapter 12).

A connected QP cannot send until it knows its peer's QP number, the packet sequence number (PSN) to start
with, and the path. The CMs of the two ports exchange these in management datagrams (MADs), between the QPs
with the number 1, which every port has. The CM only carries the values. Its user moves the QP to its states.

Connecting takes three messages. The active side (the client) sends a request (REQ), which names a service by
its service ID, and describes the client's QP and the path. The passive side (the server) answers with a reply
(REP) that describes its own QP. The client confirms with "ready to use" (RTU). Instead of a REP or an RTU,
a side may send a reject (REJ) with a reason. Each side picks a communication id for the connection, and every
message after the REQ carries both, so that its receiver can find the connection.

    client                    server
    REQ_SENT     --- REQ -->  REQ_RCVD
    REP_RCVD     <-- REP ---  REP_SENT
    ESTABLISHED  --- RTU -->  ESTABLISHED
    DREQ_SENT    --- DREQ ->  DREQ_RCVD      (either side may begin this part)
    TIMEWAIT     <-- DREP --  TIMEWAIT
    IDLE                      IDLE

Disconnecting takes two messages: a disconnect request (DREQ) and a disconnect reply (DREP). Packets of the
connection may then still be in the fabric, and a new connection of the same QP could mistake them for its
own. So both sides stay in the state TIMEWAIT until such packets have expired.

MADs can be lost. The sender of a REQ, REP or DREQ therefore retransmits it until the answer arrives, and
gives up after a number of retries. A receiver that gets a duplicate sends its answer again. If its user has
not decided yet, it sends a message receipt acknowledgement (MRA), which asks the sender to wait longer.

Unreliable datagram QPs have no connection, but a client must still learn the QP number and the queue key
(Q_Key) of a service. Service ID resolution (SIDR) does that with one request and one reply.

    manager.py     receives each message, and finds the id that it belongs to
    connection.py  the state machine of one end of a connection
    sidr.py        the two ends of a service ID resolution
    base.py        what those ids share: the state, retransmission, and the port that they send through
    handler.py     the events that an id reports to its user, which is rdma_cm
    paths.py       converts between a path record and the path in a REQ
    describe.py    puts a message into words, for `--trace=cm`
"""
