"""A pipeline over links: each worker runs a further range of layers."""
