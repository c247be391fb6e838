"""`tracker.jit`: the user's step and the push onto the tape, in one compiled program.

`TrackedFunction` is what the user calls. It sorts the arguments into static and traced leaves, and keeps a
`_CompiledStep` for each set of static ones. That is a `jax.jit` of a function which takes the tape's array, runs the
user's code, packs what it logged, and returns the new tape beside the user's result. `_Lowered` and `_AheadOfTime`
make `.lower(...).compile()` work as it does in JAX.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.tree_util import default_registry

from jaxlog_tracking.buffers.pack import Layout, Words
from jaxlog_tracking.buffers.tape import MAX_CALLS, Push, TapeWriter, Window, dispatch_again
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful.transforms import CellFunction, Operand
from jaxlog_tracking.tracing.in_place import Mutables, holds_nnx_objects, run_tracking_changes
from jaxlog_tracking.tracing.primitives import no_collector
from jaxlog_tracking.tracker.channel import Address
from jaxlog_tracking.tracker.compiled_step import STILL_COMPILED, TracedStep, nothing_to_log, step_of
from jaxlog_tracking.tracker.lifecycle import Lifecycle
from jaxlog_tracking.tracker.phase import OpenPhase
from jaxlog_tracking.tracker.steps import Steps
from jaxlog_tracking.tree.boundary import Partition, Retrace, Static, is_jit_disabled, partition, picker
from jaxlog_tracking.tree.log import PyTree

Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]
_Picker: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...]]


class TrackedFunction:
    """What `tracker.jit` returns. It compiles a `_CompiledStep` for each set of static arguments."""

    def __init__(
        self, lifecycle: Lifecycle, fn: Callable[..., Any], advance: bool, options: dict[str, Any]
    ) -> None:
        if not callable(fn):
            raise JaxLogTypeError(f"tracker.jit takes a function, and got a {type(fn).__name__}.")
        # Not `updated`: the attributes of a jitted function, or the fields of a module, are not this one's.
        functools.update_wrapper(self, fn, updated=())
        self._lifecycle, self._fn, self._advance = lifecycle, fn, advance
        self._cells = CellFunction(fn)
        self._static = _Parameters(
            fn, options.pop("static_argnums", None), options.pop("static_argnames", None)
        )
        self._donated = _Parameters(
            fn, options.pop("donate_argnums", None), options.pop("donate_argnames", None)
        )
        self._options = options
        jax.jit(lambda *_: None, **options)  # so that a wrong option is an error now
        self._signatures: dict[Hashable, _Signature] = {}
        self._programs: dict[Hashable, dict[Hashable, _CompiledStep]] = {}
        self._latest: tuple[Hashable, _Signature] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)

    def _call(self, args: Args, kwargs: Kwargs, ahead: "_AheadOfTime | None") -> Any:
        lifecycle = self._lifecycle
        if lifecycle.incident_calls.waiting:
            lifecycle.call_on_incident()
        target = lifecycle.begin("A function from tracker.jit")
        window = target.window if target is not None and target.aggregates else None
        program, traced, mutables = self._program(args, kwargs, target, window)
        call = ahead.run if ahead is not None and ahead.program is program else program.compiled
        before, (after, (description,), written, changes, arrays) = self._run(
            program, call, traced, args, kwargs, window
        )
        result, layout = description.fill(arrays), description.layout
        if written is not None:
            result = self._cells.store(result, written, args, kwargs)
        if mutables is not None:
            mutables.update(changes)
        if window is not None and layout.admitted_by is not window.book:
            window.book.admit(layout)
        if target is not None:
            push: Push = layout, (), program.writer, before, after
            lifecycle.commit(target, (push,) if window else (), self._advance)
        return result

    def lower(self, *args: Any, **kwargs: Any) -> "_Lowered":
        """The program that a call would run, as from `jax.jit`. Lowering is no step; calling what it compiles to is."""
        target = self._lifecycle.target()
        window = target.window if target.aggregates else None
        program, traced, _ = self._program(args, kwargs, target, window)
        tape, lowered = self._run(program, program.compiled.lower, traced, args, kwargs, window)
        static_args = {number: arg for number, arg in enumerate(args) if self._static.has_number(number)}
        static_kwargs = {name: arg for name, arg in kwargs.items() if self._static.has_name(name)}

        def call(ahead: _AheadOfTime, given: Args, named: Kwargs) -> Any:
            # As in JAX, the static arguments are not passed again.
            if len(given) + len(static_args) == len(args):
                rest = iter(given)
                given = tuple(static_args[at] if at in static_args else next(rest) for at in range(len(args)))
            return self._call(given, {**static_kwargs, **named}, ahead)

        return _Lowered(lowered, lambda compiled: _AheadOfTime(compiled, program, tape, call))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _run(
        self,
        program: "_CompiledStep",
        call: Callable[..., Any],
        traced: Sequence[Any],
        args: Args,
        kwargs: Kwargs,
        window: Window | None,
    ) -> tuple[jax.Array | None, Any]:
        """Run `call` on the window's tape, or on a new one if that does not fit. Returns the tape and the result."""
        tape = None if window is None else window.array_of(program.writer)
        try:
            return tape, call(tape, self._cells.operand(args, kwargs), *traced)
        except (Retrace, ValueError) as error:
            failure = error
        return self._run_again(failure, call, tape, traced, args, kwargs)

    def _run_again(
        self,
        failure: Retrace | ValueError,
        call: Callable[..., Any],
        tape: jax.Array | None,
        traced: Sequence[Any],
        args: Args,
        kwargs: Kwargs,
    ) -> tuple[jax.Array | None, Any]:
        """Apart from `_run`, since a function that holds a closure pays for it in every call."""
        operands = traced, self._cells.operand(args, kwargs), self._options
        return dispatch_again(
            failure, lambda tape: call(tape, self._cells.operand(args, kwargs), *traced), tape, operands
        )

    def _program(
        self, args: Args, kwargs: Kwargs, target: Steps | OpenPhase | None, window: Window | None
    ) -> tuple["_CompiledStep", Sequence[Any], Mutables | None]:
        leaves, treedef = default_registry.flatten((args, kwargs))
        types, latest = (treedef, *map(type, leaves)), self._latest
        if latest is None or types != latest[0]:
            latest = self._latest = types, self._signatures.get(types) or self._learn(types, args, kwargs)
        pick_static, pick_traced, programs, has_nnx = latest[1]
        mutables = Mutables((args, kwargs)) if has_nnx else None
        ties = None if mutables is None else mutables.ties
        static = () if pick_static is None else pick_static(leaves)
        traced = pick_traced(leaves) if static else leaves
        key = window and window.packing, ties, static
        try:
            program = programs.get(key)
        except TypeError:
            key = *key[:2], tuple(map(Static, static))
            program = programs.get(key)
        if program is None:
            options = self._flat_options(pick_traced, args, kwargs)
            capacity = MAX_CALLS if target is None else target.tape_capacity(self._advance)
            arguments = replace(self._partition(args, kwargs), traced=())
            program = programs[key] = _CompiledStep(self, arguments, ties, options, window, capacity)
        return program, traced, mutables

    def _partition(self, args: Args, kwargs: Kwargs) -> Partition:
        static = {at for at, is_static in enumerate(self._static.leaves(args, kwargs)) if is_static}
        return partition((args, kwargs), static=static)

    def _learn(self, types: tuple[Hashable, ...], args: Args, kwargs: Kwargs) -> "_Signature":
        """`types` has the arguments' treedef, and then the type of each leaf."""
        arguments = self._partition(args, kwargs)
        pick_static = picker(arguments.fixed_positions)
        # A NumPy array in place of a JAX array is another type, and yet the same program.
        programs = self._programs.setdefault(
            (arguments.treedef, *arguments.fixed_positions, pick_static(types[1:])), {}
        )
        self._signatures[types] = _Signature(
            pick_static if arguments.fixed else None,
            picker(arguments.traced_positions),
            programs,
            holds_nnx_objects((args, kwargs)),
        )
        return self._signatures[types]

    def _flat_options(self, pick_traced: "_Picker", args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The options for a function of the tape, the cells, and then each traced leaf."""
        options = dict(self._options)
        donated = pick_traced(self._donated.leaves(args, kwargs))
        options["donate_argnums"] = [number for number, is_donated in enumerate(donated, 2) if is_donated]
        if "in_shardings" in options:
            shardings = _shardings_of_leaves(options["in_shardings"], self._static, args, kwargs)
            options["in_shardings"] = (None, None, *pick_traced(shardings))
        if "out_shardings" in options:
            options["out_shardings"] = None, None, None, None, options["out_shardings"]
        return options


class _Signature(NamedTuple):
    """For arguments of one structure and one type of each leaf: which leaves are traced, and the programs."""

    pick_static: _Picker | None
    pick_traced: _Picker
    programs: dict[Hashable, "_CompiledStep"]
    has_nnx: bool


class _CompiledStep:
    """The compiled step for one set of static arguments."""

    def __init__(
        self,
        owner: TrackedFunction,
        arguments: Partition,
        ties: tuple[int, ...] | None,
        options: dict[str, Any],
        window: Window | None,
        capacity: int,
    ) -> None:
        self.writer = TapeWriter(capacity)
        self._lifecycle, self._fn, self._cells = owner._lifecycle, owner._fn, owner._cells
        self._arguments, self._ties, self._donates = arguments, ties, bool(options["donate_argnums"])
        self._call_name = "tracker.jit" if owner._advance else None
        self._selection = None if window is None else window.selection
        # `out_shardings` follows the result's structure. Otherwise a flat list is cheaper.
        self._keeps_structure = "out_shardings" in options
        # The inner jit keeps the trace of the user's code while the outer one asks for a longer tape.
        step = self._step if window is None else jax.jit(self._step)

        def step_and_push(tape: jax.Array | None, *operands: Any) -> Any:
            if is_jit_disabled():
                self._lifecycle.notify(STILL_COMPILED)
                with jax.disable_jit(False):
                    return self.compiled(tape, *operands)
            with step_of(self._call_name, Address.of(self._lifecycle)):
                words, written, changes, result = step(*operands)
            if window is not None:
                # Raising now, before anything runs, leaves donated arguments intact.
                self._lifecycle.target().window.book.admit(words.layout)
            description = _Description(words.layout, result, self._keeps_structure)
            # As a dict's key it comes out of each call for free, whereas JAX rebuilds a static node in Python.
            return self.writer.push(tape, words.array), {description: None}, written, changes, result.traced

        step_and_push.__name__ = getattr(self._fn, "__name__", type(self._fn).__name__)
        self.compiled: Any = jax.jit(step_and_push, **options)

    def _step(self, cells: Operand | None, *traced: Any) -> tuple[Words, PyTree, PyTree, Partition]:
        """What the step logged, the cells that it wrote, its changes to NNX objects, and its result."""
        args, kwargs = self._arguments.filled(traced)

        def with_cells(*args: Any, **kwargs: Any) -> Any:
            return self._cells.run(cells, args, kwargs, logs=self._selection is not None)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._ties is None:
                return with_cells(*args, **kwargs), None, ()
            return run_tracking_changes(with_cells, (args, kwargs), self._ties, self._donates)

        if self._selection is None:
            with no_collector():
                (result, written, _), changes, _ = run(*args, **kwargs)
            return Words(Layout(), None), written, changes, self._parts(result)
        options = self._lifecycle.options
        step = TracedStep(self._selection, options.step_key)
        (result, written, cell_logs), changes, changed = step.run(run, args, kwargs, options.replicas)
        step.add_logs(result)
        step.add_logs(cell_logs)
        for each in changed:
            step.add_logs(each, only_new=True)
        if not step.found_any:
            self._lifecycle.notify(nothing_to_log("tracker.jit", self._fn))
        return step.pack(options.replicas), written, changes, self._parts(result)

    def _parts(self, result: PyTree) -> Partition:
        return partition(result).structured() if self._keeps_structure else partition(result)


class _Description:
    """What one trace returns besides arrays: the layout of its words, and a result that `fill` puts the arrays in."""

    def __init__(self, layout: Layout, result: Partition, structured: bool) -> None:
        self.layout, parts = layout, replace(result, traced=())
        self.fill: Callable[[Any], Any] = parts.filled if parts.fixed else parts.treedef.unflatten
        if structured:
            self.fill = lambda arrays: parts.filled(jax.tree.leaves(arrays))


class _Lowered:
    """A `jax.stages.Lowered` whose `compile` gives a step that logs."""

    def __init__(
        self, lowered: jax.stages.Lowered, wrap: Callable[[jax.stages.Compiled], "_AheadOfTime"]
    ) -> None:
        self._lowered, self._wrap = lowered, wrap

    def compile(self, *args: Any, **kwargs: Any) -> "_AheadOfTime":
        return self._wrap(self._lowered.compile(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)


class _AheadOfTime:
    """A `jax.stages.Compiled` that is called with the step's own arguments, and logs."""

    def __init__(
        self,
        compiled: jax.stages.Compiled,
        program: _CompiledStep,
        tape: jax.Array | None,
        call: Callable[["_AheadOfTime", Args, Kwargs], Any],
    ) -> None:
        self._compiled, self.program, self._call = compiled, program, call
        self._tape_shape = None if tape is None else tape.shape

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self, args, kwargs)

    def run(self, tape: jax.Array | None, *operands: Any) -> Any:
        if self._tape_shape is None:  # The program has no words, so it takes no tape.
            return tape, *self._compiled(None, *operands)[1:]
        if tape is None or tape.shape != self._tape_shape:
            raise Retrace(self._tape_shape)
        return self._compiled(tape, *operands)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)


class _Parameters:
    """The arguments that a pair of options such as `donate_argnums` and `donate_argnames` picks."""

    def __init__(
        self, fn: Callable[..., Any], numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        # As in JAX, giving only one of the two covers an argument however it is passed.
        if (numbers is None) != (names is None):
            for number, name in enumerate(_parameter_names(fn)):
                if number in self._numbers or name in self._names:
                    self._numbers.add(number)
                    self._names.add(name)

    def leaves(self, args: Args, kwargs: Kwargs) -> list[bool]:
        """For each leaf of `(args, kwargs)`, whether it is in a picked argument."""
        by_number = tuple(bool({number, number - len(args)} & self._numbers) for number in range(len(args)))
        return _for_each_leaf((by_number, {name: name in self._names for name in kwargs}), (args, kwargs))

    def has_number(self, number: int) -> bool:
        return number in self._numbers

    def has_name(self, name: str) -> bool:
        return name in self._names


def _parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _for_each_leaf(prefix: PyTree, tree: PyTree) -> list[Any]:
    """For each leaf of `tree`, what stands above it in `prefix`."""
    treedef: Any
    items, treedef = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    subtrees = treedef.flatten_up_to(tree)
    return [item for item, subtree in zip(items, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def _shardings_of_leaves(in_shardings: PyTree, static: _Parameters, args: Args, kwargs: Kwargs) -> list[Any]:
    """`in_shardings`, which passes over static arguments, for each leaf of `(args, kwargs)`."""
    try:
        if isinstance(in_shardings, list | tuple):
            numbers = [number for number in range(len(args)) if not static.has_number(number)]
            given = dict(zip(numbers, in_shardings, strict=True))
            in_shardings = tuple(map(given.get, range(len(args))))
        return _for_each_leaf((in_shardings, None), (args, kwargs))
    except ValueError as error:
        raise JaxLogValueError(
            f"in_shardings does not fit the {len(args)} positional arguments: {error}"
        ) from error
