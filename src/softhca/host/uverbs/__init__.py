"""The verbs device, /dev/infiniband/uverbsN, with the write() ABI of Linux."""
