"""Looks into a model: its arrays, its activations, and what passes through its optimiser.

- `arrays` has `watch`, which measures each array in a tree.
- `optimizer` has `watch_optimizer`, which does that for gradients, updates and parameters.
- `tables` computes the statistics for both, and `update_health` the keys of Adam that `health=True` adds.
- `probe` has `probe`, which records the output of each module. `twins` makes the copies of Equinox and NNX modules
  that report their calls, and `calls` marks the output of each such call.
"""
