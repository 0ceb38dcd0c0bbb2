"""The Mellanox InfiniHost III Ex, as a PCI device. docs/infinihost.md is its manual."""
