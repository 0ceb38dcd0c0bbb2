"""The verbs device, /dev/infiniband/uverbsN, with the `write` and ioctl ABIs of Linux.

A program creates, changes and destroys its verbs objects (see verbs/) by commands. libibverbs writes each
command to this file, and the response is stored in the program's memory before the `write` returns. Commands
name an object by its handle, a number that is valid only for that open file. Sending and receiving need no
commands: they go through queues that the program maps from the file.

file.py is the open file, and resources.py holds what the program owns through it. dispatch.py finds a
command's handler in table.py. The handlers are in device.py, memory.py, queues.py, qp.py and xrc.py, and
abi.py has the layouts. ioctl/ serves what the `write` ABI cannot express.
"""
