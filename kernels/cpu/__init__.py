"""Numba kernels that run on the host, such as the encoder, the scan and the walk."""
