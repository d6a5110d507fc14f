"""The processes of `jax.distributed`: process 0 leads, and the others follow."""
