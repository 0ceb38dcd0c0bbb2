"""A ConnectX-5, as the stock mlx5 provider and the programs on top of it see one.

This adapter stands for the card and its kernel driver together, so it has no registers for a guest to drive.
What a program sees is the card's own: the provider allocates each queue in the program's memory, writes work
queue elements (WQEs) into it, and reads completion queue entries (CQEs) from it. Libraries such as UCX skip
the provider and do that themselves.

| Files | Job |
|---|---|
| formats.py, abi.py | The layouts of the queues, and of the provider's part of each command |
| send_queue.py, receive_queue.py, completion_queue.py | Translate WQEs and CQEs to and from transport/ |
| address_vectors.py, umr.py | The segments that name a destination, and that bind a window |
| work_queues.py | A QP's queues together, and their doorbells |
| device.py, identity.py, context.py, cq.py, srq.py, qp.py | The verbs |
| xrc.py, dc.py | The verbs of XRC and DC |
| methods.py, device_memory.py, devx/ | What the driver adds to the verbs by ioctl |
| kernel_qp.py, kernel_users.py | Posting and polling from Python, in the same formats |
"""
