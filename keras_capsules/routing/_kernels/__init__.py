"""Fused routing kernels for CPUs. Only `dispatch.py` may be imported without loading Numba."""
