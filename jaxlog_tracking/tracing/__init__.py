"""Logging from inside traced code: `record`, `record_grad`, `scope`, `collect` and `debug_callback`.

`record` cannot return its value to the caller through layers of `jit`, `scan` and `grad`. So it leaves a *marker*,
an equation without outputs, in the jaxpr. A *collector* (`collect`, `tracker.jit` or `tracker.scan`) traces its
function, and then evaluates the jaxpr once more, turning each marker into an extra output, called a *record*.

- `record` has the public functions, and `collect_marked`, which runs the stages below.
- `primitives` defines the markers and records, and what `vmap` and `grad` do to them.
- `interpreter` evaluates a jaxpr and gathers its records.
- `rules` gets records out of nested jaxprs: calls, loops, branches and custom derivatives.
- `iterations` shows a `tracker.write` each iteration of a loop.
- `owners` gives each record its key, and `activations` does that for the records of `probe`.
- `flow` tells the values that a function hands on from those that it computes.
- `turns` puts the keys in the order in which they were computed.

Beside these, `in_place` lets a traced step change Flax NNX objects, and `callback` has `debug_callback`. All that
depends on the insides of JAX, Flax or Equinox is in `hooks`.
"""
