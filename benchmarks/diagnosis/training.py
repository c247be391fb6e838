"""The optimiser and the loop that all families share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.diagnosis.knobs import OTHER
from jaxlog_tracking import collect, pack_logs, record, scope, watch_optimizer

EVALUATE_EVERY = 25
_GROW_LOSS_SCALE_AFTER = 20


class Learner(NamedTuple):
    """A model's weights, and what its optimiser remembers."""

    params: Any
    optimizer: Any
    loss_scale: Any
    finite_steps: Any


class State(NamedTuple):
    """What one step hands to the next. `world` is the family's own, such as its environments."""

    learner: Learner
    saved: Any
    world: Any
    key: Any


class Trained(NamedTuple):
    """A finished training.

    Attributes:
        logs: What `pack_logs` gave in each step, stacked.
        evaluations: For each key, its value before the first step and after every `EVALUATE_EVERY`.
    """

    logs: Any
    evaluations: dict


class Family:
    """A model and its task.

    A subclass adds `init(key)`, `step(learner, world, key, knobs)` and `evaluate(params, knobs)`.

    Attributes:
        layers: The paths of the parts `FIRST`, `MIDDLE` and `HEAD`.
        traits: What it has that some cases need, such as "attention".
        loss_keys: Usual names for its loss, which it records as "loss".
    """

    name: str
    steps: int
    learning_rate: float
    layers: tuple[str, str, str]
    traits: frozenset[str]
    weight_decay = 0.0
    epsilon = 1e-8
    clip = 1e30
    loss_keys = ("loss", "train/loss", "train_loss", "training/loss")

    def world(self, params, key):
        return None

    def by_part(self, values, params):
        """For each array of the model, the one of `values` that is for its part."""

        def choose(path, _):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            parts = (part for part, layer in enumerate(self.layers) if name.startswith(f"{layer}/"))
            return values[next(parts, OTHER)]

        return jax.tree.map_with_path(choose, params)

    def optimizer(self, knobs):
        # Settings are passed as schedules, so that those of this step apply and not those in the state.
        settings = {
            "learning_rate": lambda _: knobs.learning_rate,
            "weight_decay": lambda _: knobs.weight_decay,
        }
        if "adam" in self.traits:
            core = optax.inject_hyperparams(optax.adamw)(eps=lambda _: knobs.epsilon, **settings)
        else:
            core = optax.inject_hyperparams(_sgd)(**settings)

        def distort(updates, params):
            def grow(path, update, weight):
                is_attention = any(name in jax.tree_util.keystr(path) for name in ("query", "key"))
                return update + knobs.attention_growth * weight if is_attention else update

            updates = jax.tree.map(jnp.multiply, updates, self.by_part(knobs.update_scale, updates))
            return jax.tree.map_with_path(grow, updates, params)

        tx = optax.chain(optax.clip_by_global_norm(knobs.clip), core, optax.stateless(distort))
        return watch_optimizer(tx, stateless=True, health=True)

    def learn(self, loss, learner, knobs):
        """One update on `loss(params)`. With an adaptive loss scale, one whose gradients overflow is skipped."""
        adapts = knobs.adapts_loss_scale > 0
        scale = jnp.where(adapts, learner.loss_scale, knobs.loss_scale)

        def scaled_loss(params):
            def detach(weight, is_detached):
                return jnp.where(is_detached, jax.lax.stop_gradient(weight), weight)

            return scale * loss(jax.tree.map(detach, params, self.by_part(knobs.detached, params)))

        grads = jax.tree.map(lambda grad: grad / scale, jax.grad(scaled_loss)(learner.params))
        record("loss_scale", scale, weight=adapts)
        with scope("opt"):
            updates, optimizer = self.optimizer(knobs).update(grads, learner.optimizer, learner.params)
        params = jax.tree.map(
            lambda weight: jnp.where(knobs.bfloat16_weights, jax.lax.reduce_precision(weight, 8, 7), weight),
            optax.apply_updates(learner.params, updates),
        )
        skips = adapts & ~jnp.isfinite(optax.tree.norm(grads))
        params, optimizer = optax.tree.where(skips, learner[:2], (params, optimizer))
        finite_steps = jnp.where(skips, 0, learner.finite_steps + 1) % _GROW_LOSS_SCALE_AFTER
        scale = jnp.where(skips, scale / 2, jnp.where(finite_steps == 0, scale * 2, scale))
        return Learner(params, optimizer, scale, finite_steps)

    def start(self, seed, knobs, pretrained=None):
        """The state before the first step, given that step's knobs."""
        key = jax.random.key(seed, impl="rbg")
        return self._start(key, knobs, self._init(key) if pretrained is None else pretrained)

    @functools.partial(jax.jit, static_argnums=0)
    def _init(self, key):
        return self.init(jax.random.fold_in(key, 0))

    @functools.partial(jax.jit, static_argnums=0)
    def _start(self, key, knobs, params):
        params = jax.tree.map(
            lambda weight, scale: weight * scale if weight.ndim > 1 else weight,
            params,
            self.by_part(knobs.init_scale, params),
        )
        learner = Learner(params, self.optimizer(knobs).init(params), knobs.loss_scale, jnp.int32(0))
        world = self.world(params, jax.random.fold_in(key, 1))
        return State(learner, params, world, jax.random.fold_in(key, 2))

    def advance(self, state, knobs):
        """One step, as the body of a scan."""
        learner = state.learner
        saved = optax.tree.where(knobs.saves, learner.params, state.saved)
        params = jax.tree.map(jnp.where, self.by_part(knobs.restores, saved), saved, learner.params)
        fresh = self.optimizer(knobs).init(params)
        optimizer = optax.tree.where(knobs.resets_optimizer, fresh, learner.optimizer)
        key = jax.random.fold_in(state.key, knobs.batch.astype(int))
        learner, world = self.step(
            learner._replace(params=params, optimizer=optimizer), state.world, key, knobs
        )
        return State(learner, saved, world, state.key), None

    @functools.partial(jax.jit, static_argnums=0)
    def _stretch(self, state, knobs):
        def step(state, knobs):
            (state, _), logs = collect(self.advance)(state, knobs)
            return state, pack_logs(logs)

        return jax.lax.scan(step, state, knobs)

    @functools.partial(jax.jit, static_argnums=0)
    def _evaluate(self, params, knobs):
        return self.evaluate(params, knobs)

    def train(self, seed, knobs, pretrained=None):
        """Returns what the training logged, and its last weights."""

        def at(steps):
            return jax.tree.map(lambda knob: knob[steps], knobs)

        state = self.start(seed, at(0), pretrained)
        logs, evaluations = [], [self._evaluate(state.learner.params, at(0))]
        for end in range(EVALUATE_EVERY, len(knobs.step) + 1, EVALUATE_EVERY):
            state, logged = self._stretch(state, at(slice(end - EVALUATE_EVERY, end)))
            logs.append(logged)
            evaluations.append(self._evaluate(state.learner.params, at(end - 1)))
        trained = Trained(
            jax.tree.map(lambda *words: np.concatenate(words), *logs),
            jax.tree.map(lambda *values: np.array(values), *evaluations),
        )
        return trained, state.learner.params


def _sgd(learning_rate, weight_decay):
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, momentum=0.9))
