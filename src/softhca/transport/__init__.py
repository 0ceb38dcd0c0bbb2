"""RC, UC and UD: the one protocol engine that every adapter feeds.

A message leaves through requester.py and arrives at a responder (responder.py, connected.py, reliable.py).
On RC the answer comes back to completer.py. qp.py ties them together, and hca.py finds a packet's QP.
"""
