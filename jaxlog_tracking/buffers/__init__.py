"""Takes logged values from a pytree on the device to a window's totals on the host, without stalling the device.

A value passes through these modules in order:

- `select` finds the values to log in a tree, checks them, and makes a `Marked` of each.
- `pack` puts the numbers of all marked values into one uint32 array, whose elements are called *words*. A `Layout`
  on the host says which words belong to which key. `replica_axes` maps the packing over vmapped runs.
- `dispatch` compiles the packing once for each kind of tree, so that logging from Python is one jitted call.
- `tape` keeps the words of the latest calls in a buffer on the device, the *tape*.
- `fold` fetches full tapes and merges their calls into `Totals`, in float64 on the host.

Beside that path, `history` keeps the values of the latest single steps, and `aggregator` offers the path without a
tracker, as `MetricAggregator`.
"""
