"""Prefill/decode disaggregation: workers compute prompts, and send their KV."""
