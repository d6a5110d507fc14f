"""Quantisation methods, for linear layers and experts alike."""
