"""Executors for several processes and hosts, workers, and the links between them."""
