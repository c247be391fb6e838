"""The run folder: its format, and writing, reading and comparing it. Nothing here imports JAX."""
