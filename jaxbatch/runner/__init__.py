"""Runs the scheduler's output on a mesh of devices."""
