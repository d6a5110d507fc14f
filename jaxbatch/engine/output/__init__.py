"""From sampled tokens to the results that callers read."""
