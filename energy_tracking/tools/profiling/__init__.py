"""Drives NVIDIA's profilers, Nsight Systems (nsys) and Nsight Compute (ncu), and reads what they write."""

from energy_tracking.tools.profiling.block import profile

__all__ = ["profile"]
