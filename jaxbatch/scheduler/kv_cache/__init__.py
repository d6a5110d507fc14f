"""Who holds each page of the KV cache, and the prefix cache."""
