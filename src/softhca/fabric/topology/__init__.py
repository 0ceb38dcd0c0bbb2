"""Topologies: read from a file or generated as a plan, from which a subnet is built."""
