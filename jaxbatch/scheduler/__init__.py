"""Who runs next, on which pages. Plain Python: no JAX and no model names."""
