"""`JaxLogTracker`, and the parts that carry a step's values from the user's call to the run folder.

On the thread that calls the tracker:

- `tracker.py` is the public class, and `options.py` checks its arguments.
- `lifecycle.py` builds the other parts, and opens, flushes and closes them. `endings.py` does the closing when the
  process exits or is told to end.
- `steps.py` counts steps and cuts them into windows. Inside a `with tracker.phase`, `phase.py` takes its place.
- `jit.py` and `scan.py` compile the logging into the user's program, with `compiled_step.py`. A compiled loop
  reaches its tracker through the host callbacks of `channel.py`, and `loops.py` keeps track of those that run.
  `stale.py` warns of logs that a step does not refresh, and `lost_callbacks.py` of callbacks that JAX drops.
- `stacked.py` packs the steps that a loop of the user's own has returned, for `log_steps`.

On the tracker's one background thread, which is `worker.py`:

- `windows.py` folds the tapes of a window, a phase or a write into totals, and times them.
  `weights.py` warns of negative weights among them.
- `rows.py` makes a row from totals, in the same way for all three. `derived.py` and `monitor.py` add keys to it,
  and `keys.py` checks those that are known only now. `totals.py` carries running totals across rows and resumes.
- `incidents.py` searches the single steps for spikes and NaNs, and `alarm.py` tells the user of the NaNs.
  `reactions.py` takes incidents back to the user's `on_incident`, and gives them their context.
- `destinations.py` hands rows and incidents to the run folder and its mirrors.
"""
