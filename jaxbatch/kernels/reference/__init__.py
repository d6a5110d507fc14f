"""Kernels in plain XLA, which run on any device."""
