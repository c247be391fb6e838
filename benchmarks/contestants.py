"""Ways to get each window's means out of a training loop.

A contestant takes a workload, and gives `run(windows)`, which starts from the workload's first state, waits
for all of its work, and returns the last window's means. The trackers also write theirs to a CSV file.
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxlog_tracking import JaxLogTracker, Log, pack_logs, record
from jaxlog_tracking.buffers.pack import stack_arrays
from jaxlog_tracking.buffers.tape import TapeWriter
from jaxlog_tracking.reducers.numerics import to_words

WINDOW = 50
_FOLDER = tempfile.TemporaryDirectory()


def _with_means(work):
    def step(state):
        state, values = work.step(state)
        return state, {key: value.mean() if value.ndim else value for key, value in values.items()}

    return step


def _loop(work, window):
    """`run`, from a `window(state)` that gives `(state, means)`."""

    def run(windows):
        state = work.init
        for _ in range(windows):
            state, means = window(state)
        jax.block_until_ready(state)
        return means

    return run


def _steps_only(work, step):
    def window(state):
        for _ in range(WINDOW):
            state = step(state)
        return state, None

    return _loop(work, window)


def no_logging(work):
    return _steps_only(work, jax.jit(lambda state: work.step(state)[0]))


def returned_and_ignored(work, step):
    return _steps_only(work, lambda state: step(state)[0])


def float_on_each(work, step):
    def window(state):
        sums = dict.fromkeys(work.keys, 0.0)
        for _ in range(WINDOW):
            state, values = step(state)
            for key, value in values.items():
                sums[key] += float(value)
        return state, {key: total / WINDOW for key, total in sums.items()}

    return _loop(work, window)


def list_fetched_per_window(work, step):
    def window(state):
        history = []
        for _ in range(WINDOW):
            state, values = step(state)
            history.append(list(values.values()))
        return state, dict(zip(values, np.mean(jax.device_get(history), 0, float), strict=True))

    return _loop(work, window)


def buffer_update(donate=True):
    def update(buffers, index, values):
        buffers = {key: buffer.at[index].set(values[key]) for key, buffer in buffers.items()}
        return buffers, (index + 1) % WINDOW

    return jax.jit(update, donate_argnums=(0, 1) if donate else ())


def empty_buffers(keys):
    return jax.device_put(({key: np.zeros(WINDOW, np.float32) for key in keys}, np.int32(0)))


def buffer_per_key(work, step, donate=True):
    update, held = buffer_update(donate), list(empty_buffers(work.keys))

    def window(state):
        for _ in range(WINDOW):
            state, values = step(state)
            held[:] = update(*held, values)
        return state, {key: np.array(buffer).mean(dtype=float) for key, buffer in held[0].items()}

    return _loop(work, window)


def _merged_in_step(work, empty, update, totals_and_counts):
    @jax.jit
    def step(state, metrics):
        state, values = work.step(state)
        return state, update(metrics, values)

    def window(state):
        metrics = empty
        for _ in range(WINDOW):
            state, metrics = step(state, metrics)
        # Dividing on the host is faster than these libraries' own `compute`.
        return state, {key: float(total) / float(count) for key, (total, count) in totals_and_counts(metrics)}

    return _loop(work, window)


def clu_metrics(work):
    from clu.metrics import Average

    return _merged_in_step(
        work,
        {key: Average.empty() for key in work.keys},
        lambda metrics, values: {
            key: m.merge(Average.from_model_output(values[key])) for key, m in metrics.items()
        },
        lambda metrics: ((key, (m.total, m.count)) for key, m in metrics.items()),
    )


def nnx_multimetric(work):
    from flax import nnx

    graph, empty = nnx.split(nnx.MultiMetric(**{key: nnx.metrics.Average(key) for key in work.keys}))

    def update(metrics, values):
        merged = nnx.merge(graph, metrics)
        merged.update(**values)
        return nnx.state(merged)

    def totals_and_counts(metrics):
        return ((key, (m["total"], m["count"])) for key, m in nnx.to_pure_dict(metrics).items())

    return _merged_in_step(work, empty, update, totals_and_counts)


def debug_callback(work):
    sums, with_means = {}, _with_means(work)

    def add(values):
        for key, value in values.items():
            sums[key] += float(value)

    @jax.jit
    def step(state):
        state, values = with_means(state)
        jax.debug.callback(add, values)
        return state

    def window(state):
        sums.update(dict.fromkeys(work.keys, 0.0))
        for _ in range(WINDOW):
            state = step(state)
        jax.effects_barrier()
        return state, {key: total / WINDOW for key, total in sums.items()}

    return _loop(work, window)


def new_tracker(backend="csv", every=WINDOW, **options):
    return JaxLogTracker(backend, dir=tempfile.mkdtemp(dir=_FOLDER.name), every=every, **options)


def _tracked(work, tracker, run_steps):
    def run(windows):
        run_steps(windows)
        tracker.flush()
        return {key: value for key, value in tracker.latest.items() if not key.startswith("time/")}

    run.close = tracker.close
    return run


def _state_and_log_to(log, work, step):
    structure = jax.tree.structure(Log(0))

    def logged(state):
        state, values = step(state)
        log((state, structure.unflatten([values])))  # as a step that returned a Log would have made it
        return state

    return _steps_only(work, logged)


def tracker_log(work, step):
    tracker = new_tracker()
    return _tracked(work, tracker, _state_and_log_to(tracker.log, work, step))


def packed_logs(work):
    tracker = new_tracker()

    @jax.jit
    def step(state):
        state, values = work.step(state)
        return state, pack_logs(Log(values))

    def logged(state):
        state, logs = step(state)
        tracker.log(logs)
        return state

    return _tracked(work, tracker, _steps_only(work, logged))


def flatten_and_dispatch(work, step):
    """The floor for `tracker_log`: one flatten, and a compiled call that takes the values and does nothing."""
    nothing, count = jax.jit(lambda *values: values[0] + 1, keep_unused=True), len(work.keys)
    return _state_and_log_to(lambda tree: nothing(*jax.tree.leaves(tree)[-count:]), work, step)


def recording(work):
    def step(state):
        state, values = work.step(state)
        for key, value in values.items():
            record(key, value)
        return state

    return step


def tracker_jit(work, backend="csv", finds_incidents=True, **options):
    tracker = new_tracker(backend, **options)
    if not finds_incidents:  # No option turns off the search for NaNs.
        tracker._lifecycle.incidents.add = lambda fetched: None
    return _tracked(work, tracker, _steps_only(work, tracker.jit(recording(work))))


def tracker_scan(work, every=WINDOW):
    tracker, step = new_tracker(every=every), recording(work)

    def loop(windows):
        return tracker.scan(lambda state, _: (step(state), None), work.init, length=windows * every)[0]

    return _tracked(work, tracker, jax.jit(loop, static_argnums=0))


def bare_scan(work, every=WINDOW):
    """The floor for `tracker_scan`: each window's values are handed to the host, which does nothing with them."""

    def step(state, _):
        state, values = work.step(state)
        return state, jnp.stack(list(values.values()))

    def window(state, _):
        state, values = jax.lax.scan(step, state, length=every)
        io_callback(lambda values: None, None, values, ordered=True)
        return state, None

    compiled = jax.jit(lambda windows: jax.lax.scan(window, work.init, length=windows)[0], static_argnums=0)

    def run(windows):
        jax.block_until_ready(compiled(windows))

    return run


def _pushed(tape, values, computed):
    """What a tracker's compiled code does with scalars."""
    return TapeWriter(WINDOW).push(tape, to_words(stack_arrays(list(values), computed)))


def _blank_tape(work):
    return jnp.zeros(WINDOW * len(work.keys), np.uint32)


def _carrying(work, array, update):
    """A step that also takes an array, and returns `update(array, values)` for the next one."""

    @jax.jit
    def step(array, state):
        state, values = work.step(state)
        return update(array, values.values()), state

    def run(windows):
        own, state = array, work.init
        for _ in range(windows * WINDOW):
            own, state = step(own, state)
        jax.block_until_ready((own, state))

    return run


def one_more_array(work):
    """The floor for `tracker_jit`: one number enters the step and leaves it."""
    return _carrying(work, jnp.int32(0), lambda count, _: count + 1)


def push_in_step(work):
    """The compiled code of `tracker_jit`, called directly."""
    return _carrying(work, _blank_tape(work), lambda tape, values: _pushed(tape, values, True))


def push_after_step(work, step):
    """One flatten, and the compiled code of `tracker_log`, called directly."""
    push, tape = jax.jit(lambda tape, *values: _pushed(tape, values, False)), _blank_tape(work)

    def log(tree):
        nonlocal tape
        tape = push(tape, *jax.tree.leaves(tree)[-len(work.keys) :])

    return _state_and_log_to(log, work, step)


def _without_rows(work, steps_for):
    """The steps of `steps_for(tracker)`, with a tracker whose background thread drops each window."""
    tracker = new_tracker()
    tracker._lifecycle.steps.windows.end = lambda tapes, request, end: None
    return _tracked(work, tracker, steps_for(tracker))


def jit_without_rows(work):
    return _without_rows(work, lambda tracker: _steps_only(work, tracker.jit(recording(work))))


def log_without_rows(work, step):
    return _without_rows(work, lambda tracker: _state_and_log_to(tracker.log, work, step))


def returning_step(work):
    return jax.jit(_with_means(work))


def everyone(work):
    """`{name: a function that makes the contestant}`. Those that return the values share one compiled step."""
    step = returning_step(work)
    return {
        "no logging": lambda: no_logging(work),
        "returned and ignored": lambda: returned_and_ignored(work, step),
        "returned and ignored (control)": lambda: returned_and_ignored(work, step),
        "flatten and empty dispatch": lambda: flatten_and_dispatch(work, step),
        "float() on each": lambda: float_on_each(work, step),
        "list fetched per window": lambda: list_fetched_per_window(work, step),
        "buffer per key": lambda: buffer_per_key(work, step),
        "buffer per key, not donated": lambda: buffer_per_key(work, step, donate=False),
        "clu.metrics": lambda: clu_metrics(work),
        "nnx.MultiMetric": lambda: nnx_multimetric(work),
        "jax.debug.callback": lambda: debug_callback(work),
        "tracker.log": lambda: tracker_log(work, step),
        "pack_logs and tracker.log": lambda: packed_logs(work),
        "tracker.jit": lambda: tracker_jit(work),
        "tracker.scan": lambda: tracker_scan(work),
    }
