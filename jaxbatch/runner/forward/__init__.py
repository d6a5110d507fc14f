"""The forward pass: one program for all pipeline stages."""
