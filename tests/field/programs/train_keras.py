"""A Keras convnet on the torch backend. The fault: the loss takes the model's logits for probabilities."""

import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
from common import FAULT, noisy_patterns, parse_args

args = parse_args()
keras.utils.set_random_seed(42)
images, labels = (tensor.numpy() for tensor in noisy_patterns(1280, (12, 12, 1), seed=1, noise=1.5))

if args.resume:
    model = keras.saving.load_model(args.resume)
    initial_epoch = int(Path(args.resume).stem.removeprefix("model_at_epoch_"))
else:
    model = keras.Sequential(
        [
            keras.Input(shape=(12, 12, 1)),
            keras.layers.Conv2D(8, kernel_size=3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10),
        ]
    )
    model.compile(
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=not FAULT),
        optimizer=keras.optimizers.Adam(learning_rate=1e-3),
        metrics=["accuracy"],
    )
    initial_epoch = 0

model.summary()
model.fit(
    images,
    labels,
    batch_size=32,
    epochs=4,
    initial_epoch=initial_epoch,
    validation_data=tuple(tensor.numpy() for tensor in noisy_patterns(256, (12, 12, 1), seed=2, noise=1.5)),
    callbacks=[keras.callbacks.ModelCheckpoint(args.output_dir / "model_at_epoch_{epoch}.keras")],
)
model.save(args.output_dir / "final_model.keras")
