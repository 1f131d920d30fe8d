"""Flax NNX, saved by Orbax as several items. $CASE names a fault or a look-alike."""

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax_common import CASE, examples, parse_args


class Net(nnx.Module):
    def __init__(self, rngs):
        self.offset = nnx.Variable(jax.numpy.linspace(-1, 1, 8))
        self.body = nnx.Linear(8, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        x = self.body(x + self.offset[...])
        x = jax.lax.stop_gradient(x) if CASE == "frozen" else x
        return self.head(self.dropout(nnx.relu(self.norm(x))))


TRAINED = nnx.All(nnx.Param, nnx.PathContains("head")) if CASE == "filtered" else nnx.Param


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, TRAINED))(model)
    optimizer.update(model, grads)
    return loss


args, options = parse_args(), ocp.CheckpointManagerOptions(step_prefix="step")
model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=TRAINED)
parts = {"model": model, "optimizer": optimizer}
if args.resume:
    wanted = {name: ocp.args.StandardRestore(nnx.state(part)) for name, part in parts.items()}
    with ocp.CheckpointManager(args.resume, options=options) as manager:
        restored = manager.restore(args.from_step, args=ocp.args.Composite(**wanted))
    for name in ["model"] if CASE == "no-optimizer" else parts:
        nnx.update(parts[name], restored[name])

with ocp.CheckpointManager(args.output_dir, options=options) as manager:
    for step in range((args.from_step or 0) + 1, args.steps + 1):
        print(f"step {step} loss {train_step(model, optimizer, *examples(step)):.5f}")
        if step % 20 == 0:
            items = {name: ocp.args.StandardSave(nnx.state(part)) for name, part in parts.items()}
            manager.save(step, args=ocp.args.Composite(**items, progress=ocp.args.JsonSave({"step": step})))
