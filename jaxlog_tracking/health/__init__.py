"""What went wrong in a run. Nothing here needs JAX."""
