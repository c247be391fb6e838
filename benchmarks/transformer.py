"""A real workload: a language model in Equinox or Flax Linen, with its optimiser's state."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

VOCABULARY = 256


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]

    def __init__(self, width, key):
        keys = jax.random.split(key, 3)
        self.attention = eqx.nn.MultiheadAttention(4, width, key=keys[0])
        self.up = eqx.nn.Linear(width, 4 * width, key=keys[1])
        self.down = eqx.nn.Linear(4 * width, width, key=keys[2])
        self.norms = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)

    def __call__(self, x):
        h = jax.vmap(self.norms[0])(x)
        x += self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(lambda token: self.down(jax.nn.gelu(self.up(self.norms[1](token)))))(x)


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block] | Block
    head: eqx.nn.Linear

    def __init__(self, width, depth, key, scanned=False):
        keys = jax.random.split(key, depth + 2)
        self.embedding = eqx.nn.Embedding(VOCABULARY, width, key=keys[0])
        make = functools.partial(Block, width)
        self.blocks = eqx.filter_vmap(make)(keys[2:]) if scanned else list(map(make, keys[2:]))
        self.head = eqx.nn.Linear(width, VOCABULARY, key=keys[1])

    def __call__(self, tokens, remat=False):
        def run(block, x):
            return (eqx.filter_checkpoint(block) if remat else block)(x)

        x = jax.vmap(self.embedding)(tokens)
        if isinstance(self.blocks, list):
            for block in self.blocks:
                x = run(block, x)
        else:
            arrays, rest = eqx.partition(self.blocks, eqx.is_array)
            x, _ = jax.lax.scan(lambda x, layer: (run(eqx.combine(layer, rest), x), None), x, arrays)
        return jax.vmap(self.head)(x)


class LinenMlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1], name="down")(nn.gelu(nn.Dense(4 * x.shape[-1], name="up")(x)))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        attention = nn.MultiHeadDotProductAttention(4, name="attention")
        x += attention(nn.LayerNorm()(x), mask=jnp.tri(x.shape[1], dtype=bool))
        return x + LinenMlp(name="mlp")(nn.LayerNorm()(x)), None


class LinenTransformer(nn.Module):
    width: int
    depth: int
    scanned: bool
    remat: bool

    @nn.compact
    def __call__(self, tokens):
        block = nn.remat(LinenBlock) if self.remat else LinenBlock
        x = nn.Embed(VOCABULARY, self.width, name="embedding")(tokens)
        if self.scanned:
            stack = nn.scan(block, variable_axes={True: 0}, split_rngs={"params": True}, length=self.depth)
            x, _ = stack(name="blocks")(x, None)
        else:
            for layer in range(self.depth):
                x, _ = block(name=f"blocks_{layer}")(x)
        return nn.Dense(VOCABULARY, name="head")(x)


def language_model(*, width, depth, batch, length, scanned=False, remat=False, library="equinox"):
    """`(params, loss)`. `loss(params, wrap)` calls `wrap(model)` in the model's place, and gives token losses too."""
    tokens = jax.random.randint(jax.random.key(1), (batch, length + 1), 0, VOCABULARY)
    if library == "equinox":
        params, rest = eqx.partition(Transformer(width, depth, jax.random.key(0), scanned), eqx.is_array)

        def logits(params, wrap):
            model = wrap(eqx.combine(params, rest))
            return jax.vmap(lambda sequence: model(sequence, remat))(tokens[:, :-1])
    else:
        model = LinenTransformer(width, depth, scanned, remat)
        params = model.lazy_init(jax.random.key(0), jax.ShapeDtypeStruct((1, length), jnp.int32))["params"]

        def logits(params, wrap):
            return wrap(model).apply({"params": params}, tokens[:, :-1])

    def loss(params, wrap):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, wrap), tokens[:, 1:])
        return losses.mean(), losses

    return params, loss


def training(tx, **sizes):
    """`(state, step)`, where the state holds only arrays and `step(state)` gives `(state, token losses)`.

    `step(state, wrap)` calls `wrap(model)` in the model's place.
    """
    params, loss = language_model(**sizes)

    def step(state, wrap=lambda model: model):
        grads, losses = jax.grad(loss, has_aux=True)(state["params"], wrap)
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, losses

    return {"params": params, "opt_state": tx.init(params)}, step
