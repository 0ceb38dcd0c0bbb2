"""rdma_cm: connections by IP address and port. Imported when a node first needs it."""
