"""The firmware, which executes the driver's commands.

The driver writes an opcode, two modifiers and two 64-bit parameters into the command register (HCR), and sets
its `go` bit. A parameter is an immediate value, or the bus address of a mailbox: a buffer in host memory that
holds the command's input or receives its output. The firmware executes the command, stores a status, and
clears `go`. If the driver has asked for it, the firmware also reports the end as an event.

Each command is one small function, which fails by raising `CommandError` with the status.
"""
