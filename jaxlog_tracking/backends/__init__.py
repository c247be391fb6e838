"""Backends, which copy a run to W&B, TensorBoard, MLflow or the console. Nothing here imports JAX.

A *backend* is the class for one service. `base` has their interface, and `registry` finds one by its name. A *mirror*
is one backend following one run folder, and `delivery` gets the rows to each. A new built-in backend gets its
name in `registry`. What depends on the insides of the W&B client, such as its log and its queries, is in `wandb*`.
"""
