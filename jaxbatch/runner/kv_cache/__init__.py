"""The KV cache and the recurrent state on the devices."""
