"""The parts of `scripts/benchmarks/gpu_check.py`."""
