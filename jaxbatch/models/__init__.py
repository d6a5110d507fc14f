"""The families. Each says how its layers are put together."""
