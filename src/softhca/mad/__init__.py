"""Management datagrams (MADs): agents, transactions, long messages and directed routes.

This package knows nothing of how a packet travels, so a host's port and a node's firmware both use it.
wire/mad.py says what a MAD is.
"""
