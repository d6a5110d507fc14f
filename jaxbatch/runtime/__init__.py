"""Runs plans on the device: buckets, packing, state pools, the step and the sampler."""
