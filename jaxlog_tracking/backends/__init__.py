"""Backends, which copy a run to W&B, TensorBoard, MLflow or the console. Nothing here imports JAX.

A *backend* is the class for one service. `base` has their interface, and `registry` finds one by its name. A *mirror*
is one backend following one run folder, and `delivery` gets the rows to each.
"""
