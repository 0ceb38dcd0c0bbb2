"""What answers and what manages on the fabric: agents, the subnet manager and its administrator."""
