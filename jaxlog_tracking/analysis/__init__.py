"""Runs as numbers: choosing, grouping, aligning and summarising them. Nothing here needs JAX."""
