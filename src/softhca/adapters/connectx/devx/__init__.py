"""DevX: the interface through which a program gives commands to a ConnectX's firmware itself.

With the verbs, the kernel driver writes the firmware's commands. With DevX, a program writes them, and the
driver only marks each with the program's identity. The program thus reaches features that the verbs lack, and
chooses where its queues lie. It registers that memory as a UMEM (user memory), and names it by number.

Here a command is translated into the same objects that the verbs make. docs/devx.md lists what is supported.

| Files | Job |
|---|---|
| methods.py | The driver's part: the ioctl methods that carry the commands |
| table.py, formats.py | The table of commands, how they fail, and their layouts |
| queries.py | What the adapter and its port say about themselves |
| umem.py, mkey.py, cq.py, rmp.py, qp.py, dct.py | One kind of object each |
| states.py | The commands on a QP that exists, which also apply to a QP of the verbs |
| events.py | Event channels, and the events of DevX objects |
"""
