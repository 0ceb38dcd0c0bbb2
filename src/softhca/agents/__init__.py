"""What the firmware of every node answers: subnet management, performance counters and traps.

A management datagram (MAD) comes in through firmware.py if the node has no driver, and through the driver
otherwise. Both ways lead to answers.py, and from there to sma.py or pma.py.
"""
