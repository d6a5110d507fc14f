"""Flax NNX layers, model families and checkpoint loading."""
