"""`JaxLogTracker`, the class that users hold.

It finds the values in what it is given, and leaves the rest to its `Lifecycle`. It is also a pytree, whose one leaf is
its number, so that it can be an argument of `jax.jit`.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, ParamSpec, Self, TypeVar, overload

import jax
import numpy as np

from jaxlog_tracking.backends.base import Backend
from jaxlog_tracking.buffers.dispatch import TreePacker
from jaxlog_tracking.buffers.select import (
    Chosen,
    Selection,
    choose_for_log,
    choose_for_write,
    shape_of,
    without_media,
)
from jaxlog_tracking.buffers.tape import Window
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.rows import as_globs
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.runs.reader import Run
from jaxlog_tracking.runs.resume import FolderSetup
from jaxlog_tracking.tracker.channel import Address, Settings
from jaxlog_tracking.tracker.compiled_step import write_in_compiled_code
from jaxlog_tracking.tracker.jit import TrackedFunction
from jaxlog_tracking.tracker.lifecycle import BY_NUMBER, Lifecycle
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.phase import OpenPhase, Phase
from jaxlog_tracking.tracker.scan import Scanner
from jaxlog_tracking.tracker.stacked import StackedSteps
from jaxlog_tracking.tree.boundary import is_traced
from jaxlog_tracking.tree.log import PyTree
from jaxlog_tracking.tree.walk import flatten

P = ParamSpec("P")
Result = TypeVar("Result")
Carry = TypeVar("Carry")

# The default of `spikes`. It stands for these keys under all their usual names, also where a program passes it.
_USUAL_SPIKES = ("*loss", "*grads/global_norm")


@jax.tree_util.register_pytree_node_class
class JaxLogTracker:
    """Aggregates values on the device, and writes a row per window to a run folder and its mirrors.

    It can be an argument of `jax.jit`, inside which `scan` and `write` work. Trackers with the same options then
    share one compiled program.

    Args:
        backend: `"csv"` (the run folder alone), `"wandb"`, `"tensorboard"`, `"console"`, `"mlflow"`, a
            plugin's name, a `Backend`, or a list of these. `"none"` only counts steps and serves phases.
            The environment variable `JAXLOG_BACKEND` replaces it.
        dir: The run folder. By default `runs/<name>`, or a new folder under `runs/`; the environment
            variable `JAXLOG_DIR` replaces `runs`. It is created at the first use. An fsspec URL, such as
            `gs://bucket/run`, gets the run from a local copy, in the background.
        project: The project in W&B, or the experiment in MLflow.
        name: The run's name.
        config: Hyperparameters, as a dict, a dataclass or an argparse namespace.
        every: The steps in a window. A row is written whenever the count reaches a multiple of it.
        total_steps: The expected count at the end, for the console's time left.
        step_key: The key of an integer in the logged tree, which rows then show in place of the count.
        include: Glob patterns; if given, only matching keys are kept.
        exclude: Glob patterns of keys to leave out.
        rename: Replaces leading parts of keys, as in `{"opt_state/inner_state": "opt"}`. All other options see
            the new keys.
        derive: More keys, computed on the host from each row, as in `{"error": lambda row: 1 - row["acc"]}`.
        resume: Continue the run in the folder, or start one if there is none.
        start_step: The count to go on from. In a resumed run, later rows are moved to a backup.
        overwrite: Replace a run that is in the folder. A tracker that this thread left open there is closed first.
        fork_from: A run, its folder or its URL. The new run begins with that run's rows, media and totals up to
            `start_step`, or else up to its end. With `resume=True`, a fork that exists is resumed.
        tags: Words by which to find the run, also in W&B and MLflow.
        notes: Free text about the run.
        on_nonfinite: What a NaN or an infinity causes: `"warn"`, `"raise"` or `"ignore"`.
        spikes: Glob patterns of the keys in which a single step far above its neighbours is an incident. By default,
            losses and the norms of gradients and updates, under their usual names.
        on_incident: Called once with each `Incident`, on the training thread, by the next call on the tracker after it
            was found. It may save a checkpoint, or raise. Several processes do not call it at the same step.
        replicas: The number of independent runs that the leading axis of every value indexes. For nested
            vmaps it is a tuple, outermost first, and the runs are numbered in row-major order.
        close_timeout: The most seconds that `close` waits for mirrors, and that it and `flush` wait for an upload.
        flush_on_sigterm: Save the open window when the process gets SIGTERM.
        monitor: Add compilations and memory to each window's row, and `time/seconds` to each phase.

    Examples:
        >>> from jaxlog_tracking import JaxLogTracker, Log, read_run
        >>> with JaxLogTracker("csv", name="example", every=2) as tracker:
        ...     for loss in (4.0, 2.0, 1.0):
        ...         tracker.log({"loss": Log(loss)})
        >>> read_run(tracker.dir).series("loss")
        (array([2, 3]), array([3., 1.]))
    """

    _passed_as: Address | None = None
    _scanner: Scanner | None = None

    def __init__(
        self,
        backend: str | Backend | Sequence[str | Backend] = "csv",
        *,
        dir: str | os.PathLike[str] | None = None,
        project: str | None = None,
        name: str | None = None,
        config: object = None,
        every: int = 50,
        total_steps: int | None = None,
        step_key: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        derive: Mapping[str, Callable[[Mapping[str, Any]], object]] | None = None,
        resume: bool = False,
        start_step: int | None = None,
        overwrite: bool = False,
        fork_from: str | os.PathLike[str] | Run | None = None,
        tags: Iterable[str] | None = None,
        notes: str | None = None,
        on_nonfinite: Literal["warn", "raise", "ignore"] = "warn",
        spikes: str | Iterable[str] | None = _USUAL_SPIKES,
        on_incident: Callable[[Incident], object] | None = None,
        replicas: int | Sequence[int] | None = None,
        close_timeout: float = 60,
        flush_on_sigterm: bool = False,
        monitor: bool = False,
    ) -> None:
        folder = FolderSetup(
            dir=dir,
            project=project,
            name=name,
            config=config,
            resume=resume,
            start_step=start_step,
            overwrite=overwrite,
            replicas=Replicas.of(replicas),
            step_key=step_key,
            fork_from=fork_from,
            tags=tags,
            notes=notes,
        )
        options = Options(
            folder=folder,
            selection=Selection.of(include, exclude, rename),
            derive={} if derive is None else derive,
            every=every,
            total_steps=total_steps,
            step_key=step_key,
            on_nonfinite=on_nonfinite,
            spikes=None
            if spikes is None or (isinstance(spikes, tuple) and spikes == _USUAL_SPIKES)
            else as_globs(spikes, "spikes"),
            on_incident=on_incident,
            close_timeout=close_timeout,
            flush_on_sigterm=flush_on_sigterm,
            monitor=monitor,
        )
        self._lifecycle = Lifecycle(self, backend, options)
        self._packers: dict[str, TreePacker] = {}  # for `log`, by how their selection packs
        self._write_packers = {
            replicas: TreePacker(
                lambda tree, _: choose_for_write(tree, options.selection), options.selection, replicas
            )
            for replicas in (options.replicas, NO_REPLICAS)
        }
        self._overlooked: set[str] = set()
        self._lifecycle.give_warnings()

    def log(self, tree: PyTree, step: object = None, *, advance: bool = True) -> None:
        """One training step: add the tree's `Log` values to the window, without waiting for them.

        Args:
            tree: A pytree with `Log` nodes, a tuple of such trees, or a dict of scalars.
            step: An int or a device scalar for the row to show in place of the count.
            advance: If false, the values join the step in progress, as for a micro-batch.
        """
        target = self._lifecycle.begin("tracker.log")
        if target is None:
            return
        pushes = []
        if target.aggregates:
            window = target.window
            packer = self._packers.get(window.packing) or self._new_packer(window.selection)
            pushes = packer(tree, step, window, target.tape_capacity(advance))
            if step is not None and isinstance(target, OpenPhase):
                target.row.has_label = True
        self._lifecycle.commit(target, pushes, advance)
        self._lifecycle.call_on_incident()

    def log_steps(self, tree: PyTree) -> None:
        """Many training steps at once, such as those that a `lax.scan` has returned. It waits for the values.

        The rows are those that `log` would make of each step in turn, for one dispatch and one transfer. Rates take
        the steps to have been equally long, and to have filled the time since the last window or phase ended.

        Args:
            tree: As for `log`. The leading axis of every value and weight is steps, after the axes of replicas.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jaxlog_tracking import read_run
            >>> with JaxLogTracker(name="steps", every=2) as tracker:
            ...     tracker.log_steps({"loss": jnp.array([4.0, 2.0, 1.0])})
            >>> read_run(tracker.dir).series("loss")
            (array([2, 3]), array([3., 1.]))
        """
        lifecycle = self._lifecycle
        if (target := lifecycle.begin("tracker.log_steps")) is None:
            return
        tree, leaves, treedef = flatten(tree)
        replicas, selection = lifecycle.options.replicas, target.window.selection
        # Choosing needs to know only which leaves are a scalar in each step.
        in_one_step = [0 if len(shape_of(leaf)) == len(replicas) + 1 else leaf for leaf in leaves]
        chosen = _choose(lifecycle, self._overlooked, selection, tree, in_one_step)
        # If nothing is kept, the values that are left out still say how many steps there were.
        counted = chosen if chosen.all_sites else choose_for_log(tree, in_one_step, Selection(), None)
        stacked = StackedSteps(counted, leaves, replicas)
        if not target.aggregates:
            lifecycle.steps.skip(stacked.count)
        elif counted is not chosen or not stacked.fits_the_device:
            with lifecycle.steps.catching_up(stacked.count):
                for own in stacked.leaves_of_each_step():
                    self.log(jax.tree.unflatten(treedef, own))
        elif stacked.count:
            lifecycle.add_steps(target, *stacked.words(selection))
        lifecycle.call_on_incident()

    def _new_packer(self, selection: Selection) -> TreePacker:
        choose = functools.partial(_choose, self._lifecycle, self._overlooked, selection)
        return self._packers.setdefault(
            selection.packing, TreePacker(choose, selection, self._lifecycle.options.replicas)
        )

    def write(self, tree: PyTree, step: object = None, *, replica: int | None = None) -> None:
        """One row now, outside any window, from every leaf: scalars, `Log` nodes and media.

        Compiled code can write numbers too. The row then stands at the step at which the write ran.

        Args:
            tree: The values.
            step: What the row shows. By default it is the latest label or count.
            replica: Writes for this replica alone. The values then have no axis of replicas.
        """
        if is_traced():
            address = self._address("tracker.write")
            replica = None if replica is None else address.settings.replicas.check_number(replica)
            write_in_compiled_code(address, tree, step, replica)
            return
        lifecycle, options = self._lifecycle, self._lifecycle.options
        replica = None if replica is None else options.replicas.check_number(replica)
        if lifecycle.begin("tracker.write") is None or not lifecycle.steps.aggregates:
            return
        numbers, media, claims = without_media(tree, options.selection)
        window = Window(options.selection, lifecycle.steps.window.book.run_keys)
        pushes = self._write_packers[options.replicas if replica is None else NO_REPLICAS](
            numbers, step, window, 1
        )
        for layout, *_ in pushes if media else ():
            for key, path in layout.paths.items():
                claims.claim(key, path)
        window.book.add_run_keys({key: source for key, (source, _) in media.items()})
        window.add(pushes, 0)
        lifecycle.steps.write(window, replica, {key: value for key, (_, value) in media.items()})
        lifecycle.give_warnings()
        lifecycle.call_on_incident()

    def set_context(self, values: object) -> None:
        """Describe the steps from the next one on, until this is called again. `None` describes them no longer.

        The values are saved only around incidents, as `incident.context[step]`.

        Args:
            values: Up to 64 kB of JSON values and arrays, such as a shard or the ids of a batch's examples. Pass
                arrays that are on the host, since it waits for those on a device.

        Examples:
            >>> with JaxLogTracker(name="context", on_nonfinite="ignore") as tracker:
            ...     for shard, loss in enumerate([1.0, float("nan")]):
            ...         tracker.set_context({"shard": shard})
            ...         tracker.log({"loss": loss})
            >>> tracker.incidents[0].context
            {1: {'shard': 0}, 2: {'shard': 1}}
        """
        self._lifecycle.set_context(values)

    def update_config(self, values: object) -> None:
        """Add to the config, in the run folder and in each mirror. Nested dicts are merged.

        It takes what `config` does, so with `replicas` also a list with one for each.
        """
        self._lifecycle.update_config(values)

    def phase(self, name: str) -> AbstractContextManager[Phase]:
        """A block in which the `log` and `jit` calls of this thread or task make one row, with keys under `name/`.

        The calls do not advance the count. A block that raises writes nothing.

        Examples:
            >>> tracker = JaxLogTracker("none")
            >>> with tracker.phase("eval") as evaluation:
            ...     tracker.log({"accuracy": 0.5})
            ...     tracker.log({"accuracy": 1.0})
            >>> evaluation.result
            {'accuracy': 0.75}
        """
        if not isinstance(name, str) or not name.strip("/"):
            raise JaxLogTypeError(f"phase takes a name, such as 'eval', and got {name!r}.")
        return self._lifecycle.phase(name.strip("/"), sys._getframe(1))

    def timer(self, name: str) -> AbstractContextManager[None]:
        """A block whose seconds per step, on the host, go into the key `time/<name>`. It does not wait for the device.

        Examples:
            >>> with JaxLogTracker(name="timer") as tracker:
            ...     with tracker.timer("data"):
            ...         batch = [1.0, 2.0]
            ...     tracker.log({"size": len(batch)})
            >>> tracker.latest["time/data"] > 0
            True
        """
        return self._lifecycle.timer(name)

    @overload
    def jit(
        self, fn: Callable[P, Result], *, advance: bool = True, **jax_jit_options: Any
    ) -> Callable[P, Result]: ...

    @overload
    def jit(
        self, *, advance: bool = True, **jax_jit_options: Any
    ) -> Callable[[Callable[P, Result]], Callable[P, Result]]: ...

    def jit(self, fn: Any = None, *, advance: bool = True, **jax_jit_options: Any) -> Any:
        """Compile `fn` with the aggregation inside it. Each call is one step and one dispatch.

        It logs the `record` calls inside `fn`, the `Log` nodes in its result and the `LogState` cells that
        it writes. Arrays and Python numbers are traced. Other leaves are static, and so are Python numbers
        in an Equinox module's fields. Flax NNX objects that `fn` changes are updated, as by `nnx.jit`.

        Args:
            fn: The step. Without it, this is a decorator: `@tracker.jit(donate_argnums=0)`.
            advance: If false, the values join the step in progress.
            **jax_jit_options: As for `jax.jit`, such as `donate_argnums` or `in_shardings`.

        Examples:
            >>> from jaxlog_tracking import record
            >>> with JaxLogTracker(name="jit") as tracker:
            ...     step = tracker.jit(lambda x: record("x", x) + 1)
            ...     x = step(step(1.0))
            >>> tracker.step, tracker.latest["x"]
            (2, 1.5)
        """
        if fn is None:
            return functools.partial(self.jit, advance=advance, **jax_jit_options)
        return TrackedFunction(self._lifecycle, fn, advance, jax_jit_options)

    def scan(
        self,
        f: Callable[[Carry, Any], tuple[Carry, Any]],
        init: Carry,
        xs: PyTree = None,
        length: int | None = None,
        unroll: int | bool = 1,
    ) -> tuple[Carry, Any]:
        """`lax.scan` in which each iteration is a step, and rows arrive while it runs.

        It logs the `record` calls inside `f`, and the `Log` nodes in the carry and in the per-iteration
        output. Those in the output come back as `None`.

        Examples:
            >>> from jaxlog_tracking import Log
            >>> with JaxLogTracker(name="scan", every=50) as tracker:
            ...     x, _ = tracker.scan(lambda x, _: (x + 1, {"x": Log(x)}), 0.0, length=100)
            >>> tracker.step, tracker.latest["x"]
            (100, 74.5)
        """
        address = self._address("tracker.scan")
        if address.lifecycle is not None:
            address.lifecycle.check_not_on_worker("tracker.scan")
            address.lifecycle.call_on_incident()
        self._scanner = self._scanner or Scanner(address)
        return self._scanner.scan(f, init, xs, length, unroll)

    def _address(self, call: str) -> Address:
        if self._passed_as is not None:
            return self._passed_as
        if not self._lifecycle.is_forked:
            self._lifecycle.open(call)
        return Address.of(self._lifecycle)

    @functools.cached_property
    def _lifecycle(self) -> Lifecycle:
        """`__init__` sets this attribute, so only a tracker that JAX has rebuilt while tracing gets here."""
        raise JaxLogRuntimeError(
            "This tracker is an argument of a function that JAX is tracing, where it offers only scan and write. "
            "Call its other methods from the Python loop."
        )

    def tree_flatten(self) -> tuple[tuple[object], Settings]:
        """For JAX. This also opens the tracker, since a cached program may use it without running any Python."""
        if (address := self._passed_as) is not None:
            return (address.number,), address.settings
        if self._lifecycle.accepts_rows:
            self._lifecycle.open("A compiled function")
        self._lifecycle.loops.may_be_running = not self._lifecycle.is_forked
        return (np.int32(self._lifecycle.number),), Address.of(self._lifecycle).settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, leaves: Sequence[Any]) -> "JaxLogTracker":
        """For JAX. A tracker that a function returns is the one that was passed to it."""
        (number,) = leaves
        is_known = isinstance(number, np.integer | np.ndarray | jax.Array) and not isinstance(
            number, jax.core.Tracer
        )
        lifecycle = BY_NUMBER.get(int(number)) if is_known and not number.shape else None
        if lifecycle is not None and isinstance(tracker := lifecycle.tracker(), JaxLogTracker):
            return tracker
        tracker = object.__new__(cls)
        tracker._passed_as = Address(settings, number)
        return tracker

    def flush(self) -> None:
        """End the open window. On return the run folder holds every row so far."""
        self._lifecycle.flush()

    def close(self) -> None:
        """Flush, and finish the mirrors. It is safe to repeat, and happens by itself at interpreter exit."""
        self._lifecycle.close(failed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        is_success = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        self._lifecycle.close(failed=not is_success)

    @property
    def step(self) -> int:
        """The count of steps so far."""
        self._lifecycle.loops.wait()
        return self._lifecycle.steps.count

    @property
    def dir(self) -> Path:
        """The run folder, which for a URL is the local copy. The backend `"none"` never creates it."""
        return self._lifecycle.options.folder.dir

    @property
    def url(self) -> str | None:
        """The URL to which the run is uploaded, or `None` for a local run."""
        return self._lifecycle.options.folder.url

    @property
    def latest(self) -> dict[str, Any]:
        """The newest value of each key among the rows that are finished. It does not wait."""
        return dict(self._lifecycle.row_maker.latest)

    @property
    def incidents(self) -> list[Incident]:
        """The spikes and non-finite values found so far, by step. It does not wait; `flush` does."""
        return list(self._lifecycle.incidents.found)

    def __repr__(self) -> str:
        if self._passed_as is not None:
            return f"JaxLogTracker({self._passed_as.number!r})"
        return f"JaxLogTracker(dir={str(self.dir)!r}, step={self._lifecycle.steps.count})"


def _choose(
    lifecycle: Lifecycle, overlooked: set[str], selection: Selection, tree: PyTree, leaves: Sequence[object]
) -> Chosen:
    """What `log` takes from a tree. It warns of scalars that it passes over, unless they are among the `overlooked`."""
    chosen = choose_for_log(tree, leaves, selection, lifecycle.options.step_key)
    if keys := [key for key in chosen.overlooked if key not in overlooked]:
        overlooked.update(keys)
        lifecycle.notify(
            f"Not logged: {', '.join(map(repr, keys))}. Beside a Log, only values in a Log count. Wrap "
            f"each, as in Log(x), or silence this with exclude={keys!r}."
        )
    return chosen
