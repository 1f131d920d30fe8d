"""Fits small Keras models on torch, once for each case named. Each case's events carry its number as their rank."""

import os
import sys

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np

OPTIMIZERS = {
    "accumulating": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)),
    "scheduled": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.01, 40), clipnorm=0.001),
}


def train(case):
    keras.utils.set_random_seed(0)
    x = np.random.randn(160, 4).astype("float32")
    layers = [keras.layers.Dense(8, name="body"), keras.layers.BatchNormalization(name="norm")]
    if case == "detached":
        layers.append(keras.layers.Lambda(keras.ops.stop_gradient))
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, name="head")], name="net")
    layers[0].trainable = case not in ("frozen", "fine-tuned")
    for _ in range(2 if case == "fine-tuned" else 1):
        model.compile(OPTIMIZERS.get(case, lambda: keras.optimizers.Adam(0.01))(), "mse")
        model.fit(x, x.sum(1), batch_size=16, epochs=4, verbose=0)
        layers[0].trainable = True


for number, case in enumerate(sys.argv[1].split(",")):
    # Each case has a process, and so a probe, of its own.
    if not os.fork():
        os.environ["RANK"] = str(number)
        train(case)
        sys.exit()
    assert os.wait()[1] == 0
