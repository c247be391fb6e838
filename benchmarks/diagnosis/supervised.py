"""The families that learn from a data set: regression, a language model, a convnet and a vision transformer."""

import functools
import pydoc_data.topics

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.diagnosis.knobs import FIRST, MIDDLE, layer_input, layer_output, logits_of, sound_knobs
from benchmarks.diagnosis.layers import EquinoxMLP, dense
from benchmarks.diagnosis.training import Family
from jaxlog_tracking import probe, record


class Supervised(Family):
    """A subclass adds `data`, `losses(params, inputs, targets, knobs)`, and `spoil`, which makes targets wrong.

    `data` has inputs and targets for training, from easy to hard, and then for evaluation.
    """

    steps = 600
    batch_size = 32

    def step(self, learner, world, key, knobs):
        choice, rare, spoiling, noise = jax.random.split(key, 4)
        inputs, targets = map(jnp.asarray, self.data[:2])
        reached = len(inputs) * knobs.difficulty
        used = jnp.minimum(knobs.examples, reached)
        chosen = (jnp.floor(jax.random.uniform(choice, (self.batch_size,)) * used) * (reached / used)).astype(
            int
        )
        inputs, targets = self.prepare(inputs[chosen], noise, knobs), targets[chosen]
        share = jnp.arange(self.batch_size) / self.batch_size
        is_wrong = (share < knobs.wrong_targets).reshape(-1, *[1] * (targets.ndim - 1))
        targets = jnp.where(is_wrong, self.spoil(targets, spoiling), targets)
        # Examples with weights from a Pareto distribution, as under importance sampling.
        weights = jax.random.uniform(rare, share.shape, minval=1e-6) ** (-knobs.heavy_tails) * (
            1 - knobs.heavy_tails
        )
        is_used = share < knobs.batch_share

        def loss(params):
            losses = self.losses(params, inputs, targets, knobs)
            return record("loss", jnp.mean(weights * losses, where=is_used))

        return self.learn(loss, learner, knobs), world

    def prepare(self, inputs, key, knobs):
        return inputs * knobs.input_scale

    def evaluate(self, params, knobs):
        return {"loss": self.losses(params, *map(jnp.asarray, self.data[2:]), knobs).mean()}


class Regression(Supervised):
    """An MLP in Equinox, with Adam, on a smooth function of Gaussian inputs."""

    name = "regression"
    learning_rate = 5e-3
    layers = "layers/0", "layers/1", "head"
    traits = frozenset({"adam", "data set", "real inputs"})
    loss_keys = ("loss", "train/loss", "mse_loss", "train_loss")

    @functools.cached_property
    def data(self):
        random = np.random.default_rng(0)
        x = random.normal(size=(20_256, 6)).astype(np.float32)
        y = (
            np.sin(1.5 * x[:, 0])
            + 0.5 * x[:, 1] * x[:, 2]
            + np.abs(x[:, 3])
            + 0.3 * random.normal(size=len(x))
        )
        order = 256 + np.argsort(np.linalg.norm(x[256:], axis=1))
        return x[order], y[order], x[:256], y[:256]

    def init(self, key):
        return EquinoxMLP(6, 48, 1, key)

    def spoil(self, targets, key):
        return 4 * jax.random.normal(key, targets.shape)

    def losses(self, model, inputs, targets, knobs):
        targets = targets + knobs.other_task * jnp.tanh(inputs[:, 1])
        return (probe(model)(inputs, knobs)[:, 0] - targets) ** 2


def _attend(queries, keys, values, is_causal):
    """Attention with two heads, for arrays with the axes (..., position, feature)."""
    queries, keys, values = (x.reshape(*x.shape[:-1], 2, -1) for x in (queries, keys, values))
    logits = jnp.einsum("...qhf,...khf->...hqk", queries, keys).astype(jnp.float32) / queries.shape[-1] ** 0.5
    if is_causal:
        logits = jnp.where(np.tri(logits.shape[-1], dtype=bool), logits, -jnp.inf)
    mixed = jnp.einsum("...hqk,...khf->...qhf", jax.nn.softmax(logits).astype(values.dtype), values)
    return mixed.reshape(*mixed.shape[:-2], -1)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        project = functools.partial(dense, x.shape[-1], use_bias=False, dtype=x.dtype)
        return project("out")(_attend(*(project(name)(x) for name in ("query", "key", "value")), True))


class DecoderBlock(nn.Module):
    part: int

    @nn.compact
    def __call__(self, x, knobs):
        norm = functools.partial(nn.RMSNorm, use_scale=False, dtype=x.dtype)
        x += Attention(name="attn")(norm(name="norm_1")(x))
        hidden = nn.relu(dense(2 * x.shape[-1], "up", use_bias=False, dtype=x.dtype)(norm(name="norm_2")(x)))
        x += dense(x.shape[-1], "down", use_bias=False, dtype=x.dtype)(hidden)
        return layer_output(x, self.part, knobs)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens, knobs):
        x = nn.Embed(_LOGITS, 24, dtype=jnp.bfloat16, name="embed")(tokens)
        x += self.param("positions", nn.initializers.normal(0.1), x.shape[1:]).astype(x.dtype)
        for part in FIRST, MIDDLE:
            x = layer_input(DecoderBlock(part, name=f"blocks_{part}")(x, knobs), part, knobs)
        logits = dense(_LOGITS, "head", dtype=x.dtype)(nn.RMSNorm(dtype=x.dtype, name="norm")(x))
        return logits_of(logits, np.arange(_LOGITS) <= len(_LETTERS), knobs)


_LETTERS = " abcdefghijklmnopqrstuvwxyz.,"  # All other characters share one more token.
_LOGITS = 32


class Language(Supervised):
    """A transformer in Flax Linen and bfloat16, with AdamW, on the characters of Python's own help texts."""

    name = "language"
    learning_rate = 5e-3
    weight_decay = 0.01
    batch_size = 12
    layers = "blocks_0", "blocks_1", "head"
    traits = frozenset({"adam", "data set", "attention", "logits"})

    @functools.cached_property
    def data(self):
        text = " ".join(" ".join(pydoc_data.topics.topics.values()).lower().split())
        tokens = np.array([_LETTERS.find(letter) % (len(_LETTERS) + 1) for letter in text], np.int32)
        lines = np.random.default_rng(0).permutation(tokens[: len(tokens) // 13 * 13].reshape(-1, 13))
        held, lines = lines[:64], lines[64:]
        lines = lines[np.argsort(-np.log(np.bincount(tokens))[lines].sum(1))]
        return lines[:, :-1], lines[:, 1:], held[:, :-1], held[:, 1:]

    def init(self, key):
        return Decoder().init(key, self.data[0][:1], sound_knobs())["params"]

    def prepare(self, inputs, key, knobs):
        return inputs

    def spoil(self, targets, key):
        return jax.random.randint(key, targets.shape, 0, len(_LETTERS))

    def losses(self, params, inputs, targets, knobs):
        # The other task is the text with "a" and "e" exchanged in what is predicted.
        exchanged = jnp.where(targets == 1, 5, jnp.where(targets == 5, 1, targets))
        targets = jnp.where(knobs.other_task, exchanged, targets)
        logits = probe(Decoder()).apply({"params": params}, inputs, knobs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(-1)


class Digits(Supervised):
    """Classifies scikit-learn's digits, with noise added in training. A subclass adds `logits`, which gives 12."""

    batch_size = 16

    @functools.cached_property
    def data(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        images, labels = (images[order] / 8 - 0.6).astype(np.float32).reshape(-1, 8, 8), labels[order]
        order = 128 + np.argsort(labels[128:], kind="stable")
        return images[order], labels[order], images[:128], labels[:128]

    def prepare(self, inputs, key, knobs):
        # A run on few examples has no augmentation either.
        noise = jnp.isinf(knobs.examples) * 0.4 * jax.random.normal(key, inputs.shape)
        return (inputs + noise) * knobs.input_scale

    def spoil(self, targets, key):
        return jax.random.randint(key, targets.shape, 0, 10)

    def losses(self, params, inputs, targets, knobs):
        logits = self.logits(params, inputs, knobs)
        targets = jnp.where(knobs.other_task, 9 - targets, targets)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)


class ConvBlock(nn.Module):
    features: int
    part: int

    @nn.compact
    def __call__(self, x, knobs):
        # A 3 x 3 convolution with stride 2, as a product with patches: in a loop, XLA's own is slow on a CPU.
        size, x = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        patches = [x[:, row : row + size : 2, column : column + size : 2] for row, column in np.ndindex(3, 3)]
        x = dense(self.features, "conv", variance=2.0)(jnp.concatenate(patches, -1))
        return layer_output(nn.relu(x), self.part, knobs)


class ConvModel(nn.Module):
    @nn.compact
    def __call__(self, images, knobs):
        x = images[..., None]
        for part, features in (FIRST, 8), (MIDDLE, 16):
            x = layer_input(ConvBlock(features, part, name=f"stage_{part}")(x, knobs), part, knobs)
        return logits_of(dense(12, "classifier")(x.reshape(len(x), -1)), np.arange(12) < 10, knobs)


class Convnet(Digits):
    """A convnet in Flax Linen, with SGD and momentum."""

    name = "convnet"
    learning_rate = 0.02
    weight_decay = 1e-4
    layers = "stage_0", "stage_1", "classifier"
    traits = frozenset({"data set", "real inputs", "logits"})

    def init(self, key):
        return ConvModel().init(key, self.data[0][:1], sound_knobs())["params"]

    def logits(self, params, images, knobs):
        return probe(ConvModel()).apply({"params": params}, images, knobs)


def _standardize(x):
    return jax.nn.standardize(x, algorithm="stable")


class EncoderBlock(eqx.Module):
    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    expand: eqx.nn.Linear
    contract: eqx.nn.Linear

    def __init__(self, width, key):
        sizes = [(width, width)] * 3 + [(width, 2 * width), (2 * width, width)]
        self.query, self.key, self.value, self.expand, self.contract = (
            eqx.nn.Linear(*size, use_bias=False, key=key)
            for size, key in zip(sizes, jax.random.split(key, 5), strict=True)
        )

    def __call__(self, x, part, knobs):
        x += _attend(*(jax.vmap(each)(_standardize(x)) for each in (self.query, self.key, self.value)), False)
        x += jax.vmap(self.contract)(jax.nn.gelu(jax.vmap(self.expand)(_standardize(x))))
        return layer_output(x, part, knobs)


class Encoder(eqx.Module):
    patches: eqx.nn.Linear
    positions: jax.Array
    encoder: list[EncoderBlock]
    readout: eqx.nn.Linear

    def __init__(self, width, key):
        patches, positions, readout, *blocks = jax.random.split(key, 5)
        self.patches = eqx.nn.Linear(8, width, key=patches)
        self.positions = 0.3 * jax.random.normal(positions, (8, width))
        self.encoder = [EncoderBlock(width, key) for key in blocks]
        self.readout = eqx.nn.Linear(width, 12, key=readout)

    def __call__(self, image, knobs):
        x = jax.vmap(self.patches)(image) + self.positions
        for part, block in zip((FIRST, MIDDLE), self.encoder, strict=True):
            x = layer_input(block(x, part, knobs), part, knobs)
        return logits_of(self.readout(_standardize(x.mean(0))), np.arange(12) < 10, knobs)


class VisionTransformer(Digits):
    """A transformer in Equinox, with AdamW, whose tokens are the rows of an image."""

    name = "vision_transformer"
    steps = 800
    learning_rate = 3e-3
    weight_decay = 0.05
    layers = "encoder/0", "encoder/1", "readout"
    traits = frozenset({"adam", "data set", "real inputs", "attention", "logits"})

    def init(self, key):
        return Encoder(16, key)

    def logits(self, model, images, knobs):
        return jax.vmap(probe(model), (0, None))(images, knobs)
