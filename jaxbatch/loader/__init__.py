"""Reads checkpoints: from the hub, safetensors or Orbax."""
