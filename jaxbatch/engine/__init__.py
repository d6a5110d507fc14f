"""The engine loop, and the processing of inputs and outputs around it."""
