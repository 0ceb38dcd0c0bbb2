"""The transport layer: the one protocol engine that every adapter feeds (IBA chapter 9).

A program communicates through a queue pair (QP), which is a send queue and a receive queue. It posts work
requests to them, and learns of their outcome from a completion queue (CQ). The QP's service says what is
promised: a reliable connection (RC), an unreliable connection (UC) or unreliable datagrams (UD). Two more
reliable services save QPs in a large cluster: extended reliable connections (XRC) and dynamic ones (DC).

Three parts of each QP do the work:

- The requester (requester.py) turns send work requests into packets.
- The responder (responder.py) checks and executes the peer's requests, and on RC answers them.
- The completer (completer.py) takes those answers, and completes the send work requests.

qp.py joins the three, and hca.py finds the QP that an arriving packet is for. What differs between the
services is a table in services.py, and what follows from each kind of error is a table in errors.py.
dc_initiator.py and dc_target.py make and end DC's connections, in which the same three parts do the work.
"""
