"""Reducing values on the device, packing them into one array, and folding windows on the host."""
