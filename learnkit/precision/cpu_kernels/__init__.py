"""Kernels that make half precision fast and right on a CPU."""
