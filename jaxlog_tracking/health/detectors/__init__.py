"""Detectors turn a series into events, and know nothing of what its key means.

The tracker runs them on single steps while a run trains, and `diagnose` runs them on its rows afterwards.
"""
