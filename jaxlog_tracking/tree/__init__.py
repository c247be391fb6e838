"""Marking values in pytrees, and naming them."""
