"""Writes checkpoints in each of the ways that Orbax, Flax and Keras have, in the current folder."""

import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import flax.serialization
import jax
import jax.numpy as jnp
import keras
import numpy as np
import orbax.checkpoint as ocp
from flax.training import checkpoints
from orbax.checkpoint import v1


def save_all(folder, value):
    folder.mkdir()
    big = np.random.default_rng(0).normal(size=(200, 200)).astype("float32")
    layers = {"mlp/~/linear_0": {"w": jnp.full((2, 3), value, jnp.bfloat16)}, "big": big, "zeros": jnp.zeros(3)}
    state = {"params": layers, "best_loss": float("inf"), "causal_mask": jnp.full(2, -jnp.inf)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "standard", state | {"key": jax.random.key(0)})
    plain = {"params": {"w": layers["mlp/~/linear_0"]["w"], "big": big}, "name": "text"}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)).save(folder / "zarr3", plain)
    with ocp.CheckpointManager(folder / "manager") as manager:
        items = {"key": ocp.args.JaxRandomKeySave(jax.random.key(0)), "config": ocp.args.JsonSave({})}
        manager.save(1, args=ocp.args.Composite(state=ocp.args.StandardSave(state), **items))
    v1.save(folder / "v1", state)
    checkpoints.save_checkpoint(folder / "flax", state, 1)
    (folder / "state.msgpack").write_bytes(flax.serialization.to_bytes(state))
    for dtype in ("float32", "bfloat16"):
        layers = [keras.layers.GRU(2), keras.layers.Dropout(0.1), keras.layers.Dense(2, dtype=dtype, name="head")]
        model = keras.Sequential([keras.Input((2, 2)), *layers])
        layers[-1].bias.assign(np.full(2, value))
        model.save(folder / f"{dtype}.keras")
        if dtype == "float32":
            model.save(folder / "unzipped", zipped=False)
            model.save(folder / "legacy.h5")
            model.save_weights(folder / "model.weights.h5")


save_all(Path("whole").absolute(), 1.0)
save_all(Path("nan").absolute(), np.nan)
