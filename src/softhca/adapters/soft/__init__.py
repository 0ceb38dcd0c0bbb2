"""The soft adapter: the default and the fastest adapter, which models no particular hardware.

Programs drive it through rdma-core's stock rxe provider, the library that was written for Linux's Soft-RoCE.
The provider and the adapter exchange work requests and completions through rings in shared memory (rings.py),
whose formats are in abi.py. device.py implements the verbs.
"""
