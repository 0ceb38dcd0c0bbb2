"""Management datagrams on a host: the special QPs of each port, and the umad and issm devices."""
