"""What Linux's ib_mad module does: it sends and receives a port's management datagrams (MADs) by verbs."""
