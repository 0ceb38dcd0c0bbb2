"""What the kernel does for a node. It knows a device only through verbs/."""
