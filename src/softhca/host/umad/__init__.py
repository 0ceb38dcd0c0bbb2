"""The devices through which programs manage the subnet: umad for their datagrams, and issm for a manager."""
