"""The mirrors of a run folder, and the delivery of rows to them. Nothing here imports JAX."""
