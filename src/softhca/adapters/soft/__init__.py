"""The soft adapter, which speaks the user ABI of rdma-core's stock rxe provider."""
