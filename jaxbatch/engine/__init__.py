"""The step loop, text in and out, and counters."""
