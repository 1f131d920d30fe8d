"""Fits small Keras models on a backend, once for each case named. Each case's events carry its number as their rank."""

import os
import sys

os.environ["KERAS_BACKEND"] = sys.argv[2]

import keras
import numpy as np

OPTIMIZERS = {
    "accumulating": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)),
    "scheduled": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.01, 40), clipnorm=0.001),
    "detached-sgd": lambda: keras.optimizers.SGD(0.01),
    "detached-decayed": lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1),
}


def train(case):
    keras.utils.set_random_seed(0)
    x = np.random.randn(160, 4).astype("float32")
    layers = [keras.layers.Dense(8, name="body"), keras.layers.BatchNormalization(name="norm")]
    if case.startswith("detached"):
        layers.append(keras.layers.Lambda(keras.ops.stop_gradient))
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, name="head")], name="net")
    layers[0].trainable = case not in ("frozen", "fine-tuned")
    for _ in range(2 if case == "fine-tuned" else 1):
        optimizer = OPTIMIZERS.get(case, lambda: keras.optimizers.Adam(0.01))()
        model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=4 if case == "several-steps" else 1)
        callbacks = [keras.callbacks.LearningRateScheduler(lambda _, lr: lr / 2)] if case == "halved" else []
        held_out = (x, x.sum(1)) if case == "plain" else None
        model.fit(x, x.sum(1), batch_size=16, epochs=4, verbose=0, callbacks=callbacks, validation_data=held_out)
        layers[0].trainable = True


for number, case in enumerate(sys.argv[1].split(",")):
    # Each case has a process, and so a probe, of its own.
    if not os.fork():
        os.environ["RANK"] = str(number)
        train(case)
        sys.exit()
    assert os.wait()[1] == 0
