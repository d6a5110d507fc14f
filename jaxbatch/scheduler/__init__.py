"""Who runs next, on which pages. It knows no JAX and no model."""
