"""The ioctl ABI of the verbs device. verbs/methods.py explains its methods and attributes.

libibverbs tries a method first. If the answer is EPROTONOSUPPORT, it remembers that, and uses the command of
the `write` ABI from then on. So the methods here are only those that can do more than a command.

dispatch.py serves a call, and attributes.py reads and writes its attributes. The methods of all adapters are
in device.py and memory.py, and a driver has a table of its own. context.py has those that open a device.
"""
