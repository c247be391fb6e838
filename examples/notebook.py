"""A notebook, as a script. VS Code, PyCharm and Jupytext open it as cells.

python examples/notebook.py
"""

# %% The data, the model and the step. Run this cell once.
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from tensorboardX import SummaryWriter

from jaxlog_tracking import JaxLogTracker, read_runs

images, labels = load_digits(return_X_y=True)
images = jnp.asarray(images / 16)


@jax.jit
def train_step(weights, rate):
    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(images @ weights, labels).mean()

    value, grads = jax.value_and_grad(loss)(weights)
    return weights - rate * grads, value


# %% An old run, as another script left it for TensorBoard.
with SummaryWriter("runs/notebook/old") as writer:
    weights = jnp.zeros((64, 10))
    for step in range(1, 201):
        weights, loss = train_step(weights, 0.1)
        writer.add_scalar("loss", float(loss), step)

# %% Change the rate and run this cell again, also after an interrupt. Each rate keeps its latest run.
rate = 0.5
tracker = JaxLogTracker(dir=f"runs/notebook/rate={rate}", config={"rate": rate}, every=5, overwrite=True)
weights = jnp.zeros((64, 10))
for _ in range(200):
    weights, loss = train_step(weights, rate)
    tracker.log({"loss": loss})
tracker.flush()

# %% The tracker is still open, so this cell trains on. Run it as often as you like.
for _ in range(100):
    weights, loss = train_step(weights, rate)
    tracker.log({"loss": loss})
tracker.flush()

# %% The live page, which follows these runs as they train. After a new rate, run this cell again to add its run.
runs = read_runs("runs/notebook")
runs.show()

# %% A figure and a table of the old run beside the new ones.
tracker.close()
runs = read_runs("runs/notebook")
runs.plot("loss", log=True).figure.savefig("runs/notebook/loss.png")
print(runs.table("loss"))
