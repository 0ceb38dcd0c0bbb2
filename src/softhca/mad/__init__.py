"""Management datagrams (MADs): agents, transactions, long messages and directed routes."""
