"""Flax linen with batch statistics and dropout, optax and an Orbax manager. $CASE names a fault or a look-alike."""

import os
import sys
from typing import Any

import flax.linen as nn
import jax
import optax
import orbax.checkpoint as ocp
from flax.training import train_state
from jax_common import CASE, examples, parse_args


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="body")(x)
        x = jax.lax.stop_gradient(x) if CASE.startswith("frozen") else x
        x = nn.relu(nn.BatchNorm(use_running_average=CASE == "masked", name="norm")(x))
        return nn.Dense(4, name="head")(nn.Dropout(0.1, deterministic=False)(x))


class State(train_state.TrainState):
    batch_stats: Any
    key: Any


@jax.jit
def train_step(state, x, labels):
    def loss_of(params):
        variables, rngs = (
            {"params": params, "batch_stats": state.batch_stats},
            jax.random.fold_in(state.key, state.step),
        )
        logits, changed = state.apply_fn(variables, x, mutable=["batch_stats"], rngs={"dropout": rngs})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **changed), loss


args = parse_args()
if CASE == "no-wait":
    # The process ends, as one that does not wait for its last save may, just before Orbax renames that step.
    sys.addaudithook(lambda event, names: event == "os.rename" and str(names[1]).endswith("/60") and os._exit(0))
variables = jax.jit(Net().init)(jax.random.key(0), examples(0)[0])
tx = optax.sgd(0.1) if CASE.endswith("sgd") else optax.adamw(optax.cosine_decay_schedule(0.02, 100), weight_decay=0.01)
if CASE == "masked":
    parts = {"body": "frozen", "norm": "trained", "head": "trained"}
    tx = optax.multi_transform({"trained": tx, "frozen": optax.set_to_zero()}, parts)
elif CASE == "masked-sgd":
    tx = optax.chain(tx, optax.masked(optax.set_to_zero(), {"body": True, "norm": False, "head": False}))
state = State.create(apply_fn=Net().apply, tx=tx, key=jax.random.key(1), **variables)
if args.resume:
    with ocp.CheckpointManager(args.resume) as manager:
        restored = manager.restore(args.from_step, args=ocp.args.StandardRestore(state))
    state = restored.replace(opt_state=state.opt_state) if CASE == "no-optimizer" else restored

with ocp.CheckpointManager(args.output_dir, options=ocp.CheckpointManagerOptions(save_interval_steps=20)) as manager:
    for step in range(int(state.step) + 1, args.steps + 1):
        state, loss = train_step(state, *examples(step))
        if step % 2 == 0:
            print(f"step {step} loss {loss:.5f}")
        if step % 20 == 0:
            manager.save(step, args=ocp.args.StandardSave(state))
    manager.wait_until_finished()
    if manager.latest_step() != args.steps and CASE != "no-last-save":
        manager.save(args.steps, args=ocp.args.StandardSave(state), force=True)
