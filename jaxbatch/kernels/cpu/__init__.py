"""Kernels that are shaped for XLA's CPU back end."""
