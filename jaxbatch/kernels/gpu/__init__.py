"""Kernels for NVIDIA GPUs from Ampere on, in Mosaic GPU."""
